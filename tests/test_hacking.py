"""docs/hacking.md and the README's Python, followed as a reader would, in a copy of the source."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import REFERENCE, ROOT, copy_source, json_lines

PAGE = (ROOT / "docs/hacking.md").read_text(encoding="utf-8")
# One process for it all, since each import of torch takes seconds.
DRIVER = """
import contextlib, functools, json, shlex, sys
import ablate, bench, sample, train
from beyond import calibrate, held_out
from trainer import exam as exams
exams.PROMPTS, exams.TOKENS = 2, 3
held_out.TOKENS, calibrate.SECONDS, calibrate.FEWEST = 2, 0, 1
target, drafter, examples, commands = json.loads(sys.argv[1])
sample.load = functools.partial(sample.load, target=target, drafter=drafter, device="cpu")
exec(examples)
assert seen[0].shape[::2] == (1, model.target.config.width) and len(seen) == 1
for name, arguments in commands.items():
    with open(name, "w", encoding="utf-8") as out, contextlib.redirect_stdout(out):
        script, *arguments = shlex.split(arguments)
        sys.modules[script[:-3]].main([*arguments, "--target", target, "--device", "cpu"])
"""


def blocks(kind, text=PAGE):
    return re.findall(rf"(?ms)^```{kind}\n(.*?)^```$", text)


def test_each_experiment_is_at_most_two_edits_and_fifteen_lines():
    edits = [found for section in PAGE.split("\n## ") if (found := blocks("diff", section))]
    assert len(edits) == 4
    assert all(
        len(found) <= 2 and len(re.findall(r"\n\+(?!\+)", "".join(found))) <= 15 for found in edits
    )


@pytest.mark.parametrize("real", [False, True], ids=["tiny", "SmolLM2"])
def test_the_page_works(real, request):
    models = (REFERENCE / "target", REFERENCE / "dflare")
    models = (request.getfixturevalue("smol"), ROOT / "bundled") if real else models
    copy_source(Path())
    for diff in blocks("diff"):
        name, place = diff.split()[1].removeprefix("a/"), diff.splitlines(keepends=True)[-1][1:]
        assert Path(name).read_text(encoding="utf-8").count(place) == 1
        subprocess.run(["git", "apply"], input=diff.encode(), check=True)

    judging, _, training, sampling, benchmark = re.findall(
        r"(?m)^python (.*)", "".join(blocks("sh"))
    )
    short = " --json --max-new-tokens 6"
    sampling += short
    small = " --steps 2 --samples 3 --batch 1 --anchors 4 --response-tokens 8 --length 64"
    small += " --evaluations 1"
    Path("causal.diff").write_text(blocks("diff")[0], encoding="utf-8")  # which the copy has
    Path("bundled").mkdir()
    judging = judging.replace(' --idea="--layers 1"', "") + f" --seeds 1 --exam 2 --base='{small}'"
    commands = {} if real else {"compared": judging}
    commands |= {
        "trained": training + small,
        "repeat": sampling,
        "variant": sampling.replace("proposer repeat", "tree-size 4 --drafter ideas/channels"),
        "bench": benchmark + short + " --limit 1",
    }
    readme = blocks("python", (ROOT / "README.md").read_text(encoding="utf-8"))[-1]
    examples = readme[readme.index("from sample") :] + "".join(blocks("python"))
    arguments = json.dumps([*map(str, models), examples, commands])
    done = subprocess.run([sys.executable, "-c", DRIVER, arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    def read(name):
        return json_lines(Path(name).read_text(encoding="utf-8"))

    assert "drafter ideas/channels" in done.stderr
    assert real or "differs in: code (drafter.py)" in Path("compared").read_text(encoding="utf-8")
    assert read("repeat")[0]["token_ids"] == read("variant")[0]["token_ids"]
    assert [(row["method"], row["identical"]) for row in read("bench")][1] == ("repeat", 1)
    first = read("ideas/channels/log.jsonl")[0]
    assert first["kl"] > 0 and first["gradient_norm"] > 0 and "accuracy_1" in first
