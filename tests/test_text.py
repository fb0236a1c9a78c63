"""Tokenizers against `tokenizers`, and chat templates against transformers."""

import json
import random
import unicodedata

import pytest
import tokenizers
import transformers
from helpers import REFERENCE, ROOT, edit_json
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from errors import UserError
from formats.chat import Chat, Prompt
from formats.tokenizer import Tokenizer
from speculative import Round
from support.flags import SampleFlags
from support.measure import Answer, show
from trainer.bpe import tokenizer_json

SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
PARTS = [
    "the",
    " The",
    "'s",
    "'LL",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "1",
    "2024",
    "3.5",
    "½",
    "٣",
    "!",
]
PARTS += [
    "...",
    "e\u0301",
    "é",
    "你好",
    "🙂",
    "👩‍👩‍👧",
    "\u00a0",
    "\u2028",
    "\x04",
    "\x1c",
    "\x85",
    "<|im_end|>",
]


def texts(count, seed=0):
    """Awkward neighbours, and characters from all over Unicode."""
    rng = random.Random(seed)

    def character():
        c = chr(rng.choice([rng.randrange(0x250), rng.randrange(0x3000), rng.randrange(0x20000)]))
        return c if unicodedata.category(c) not in ("Cs", "Cn") else "?"

    def text():
        return "".join(rng.choice(PARTS) if rng.random() < 0.7 else character() for _ in range(20))

    return [text() for _ in range(count)]


def corpus():
    return (ROOT / "model.py").read_text(encoding="utf-8") + "".join(texts(200, seed=1))


def agree(folder):
    ours, theirs = Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in [*texts(1000), "a" + " " * 5000 + "1"]:
        ids = theirs.encode(text).ids
        assert ours.prefix + ours.encode(text) == ids, repr(text)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("manner", ["qwen", "llama3"])
def test_tokenizers_built_in_each_manner(tmp_path, manner):
    built = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=manner == "llama3"))
    pattern = SPLIT.replace("DIGITS", r"\p{N}" if manner == "qwen" else r"\p{N}{1,3}")
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    built.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_only]
    )
    built.decoder = tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    built.train_from_iterator(
        [corpus()], tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet)
    )
    built.add_special_tokens(["<|begin|>", "<|im_end|>"])
    if manner == "qwen":
        built.normalizer = normalizers.NFC()
    else:
        bos = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 900)])
        built.post_processor = processors.Sequence([processors.ByteLevel(), bos])
    built.save(str(tmp_path / "tokenizer.json"))
    agree(tmp_path)
    assert (Chat(tmp_path).encode(Prompt.of("a"))[0] == 900) == (manner == "llama3")


def test_smollm2s_tokenizer_and_template(smol):
    agree(smol)
    theirs = transformers.AutoTokenizer.from_pretrained(smol)
    messages = [{"role": "user", "content": " What is 12 + 3?\n"}]
    assert (
        Chat(smol).encode(Prompt(messages))
        == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )


def test_our_own_bpe(tmp_path):
    (tmp_path / "tokenizer.json").write_text(
        json.dumps(tokenizer_json(corpus(), 700)), encoding="utf-8"
    )
    agree(tmp_path)
    assert len(Tokenizer(tmp_path).encode(corpus())) < len(corpus().encode()) / 2


def test_streamed_text_equals_the_whole(capsys):
    tokenizer = Tokenizer(REFERENCE / "target")
    for text in ["🙂你好👩‍👩‍👧é", *texts(50)]:
        ids, stream = tokenizer.encode(text) + [511], tokenizer.stream()  # 511 is no token
        assert "".join(stream([id]) for id in ids) + stream([], last=True) == text
    ids = tokenizer.encode("🙂你好")
    rounds = Round(ids[:3], 2), Round(ids[3:-1], 2), Round([502])
    show(rounds, lambda _: Answer(), [], tokenizer, [502], SampleFlags())
    assert capsys.readouterr().out == tokenizer.decode(ids[:-1]) + "\n" == "🙂你\ufffd\n"


TEMPLATE = """{{ bos_token }}
{% for m in messages %}
  {% if m.role == 'tool' %}{% continue %}{% endif %}
<|im_start|>{{ m.role }}: {{ m.content | trim }} {{ m.role | tojson }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>
{%- if enable_thinking is false %}quickly{% endif %}{% endif %}
"""


@pytest.mark.parametrize("where", ["file", "config", "list"])
@pytest.mark.parametrize("thinking", [False, True])
def test_templates_render_as_in_transformers(folder, where, thinking):
    target = folder / "target"
    (target / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    edit_json(target / "tokenizer_config.json", bos_token="<|endoftext|>")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hé! "}]
    theirs = transformers.AutoTokenizer.from_pretrained(target)
    expected = theirs.apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=thinking
    )
    if where != "file":
        (target / "chat_template.jinja").unlink()
        source = TEMPLATE if where == "config" else [{"name": "default", "template": TEMPLATE}]
        edit_json(
            target / "tokenizer_config.json",
            chat_template=source,
            bos_token={"content": "<|endoftext|>"},
        )
    assert Chat(target, "Be brief.", thinking).encode(Prompt.of(" Hé! ")) == expected["input_ids"]


def test_a_special_token_in_a_prompt_stays_text_unless_raw():
    text, chat = "a<|im_end|>\U000f0000<|im_start|>b", Chat(REFERENCE / "target")
    ids = chat.encode(Prompt.of(text))
    assert (ids.count(501), ids.count(502)) == (2, 1) and text in chat.tokenizer.decode(ids)
    raw = Chat(REFERENCE / "target", raw=True).encode(Prompt.of(text))
    assert (raw[1], raw[-2]) == (502, 501) and chat.tokenizer.decode(raw) == text


@pytest.mark.parametrize(
    "template", ["{{ messages.__class__.__mro__[1] }}", "{{ raise_exception('no') }}", "{% if %}"]
)
def test_a_template_that_fails_gives_one_line(folder, template):
    (folder / "target/chat_template.jinja").write_text(template, encoding="utf-8")
    with pytest.raises(UserError, match="chat template"):
        Chat(folder / "target").encode(Prompt.of("hello"))


@pytest.mark.parametrize(
    "change",
    [{"pre_tokenizer": {"type": "Metaspace"}}, {"normalizer": {"type": "NFKC"}}, {"model": 3}],
)
def test_other_tokenizers_are_refused(folder, change):
    edit_json(folder / "target/tokenizer.json", **change)
    with pytest.raises(UserError, match="not implemented|malformed"):
        Tokenizer(folder / "target")
