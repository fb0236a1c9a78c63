# %% [markdown]
# # A tour of DFlash and DFlare
# `python docs/tour.py` takes a few minutes. Or open it as a notebook: each `# %%` is a cell. Read
# it beside model.py, drafter.py, speculative.py and train.py. Sections are DFlash's.
# The *target* is the model that is sped up. The *drafter* guesses its next tokens from the outputs
# of a few of its layers, the *taps*.

# %%
import statistics
import sys
import tempfile
import timeit
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

HERE = Path(globals().get("__file__", "tour.py")).resolve()  # a notebook has no __file__
sys.path.insert(0, str(next(p for p in HERE.parents if (p / "speculative.py").exists())))

from drafter import Drafter, block_mask
from model import Cache, Mask, causal
from sample import load
from sampler import Sampler
from speculative import Decoder, speculate
from train import train_drafter

DRAWS, STEPS, TOKENS = 150, 150, 64  # lower these for a quicker tour
model = load(drafter="bundled", device="cpu")
target, drafter = model.network(), model.drafter  # model.target is plain torch, and slower
assert drafter
taps, like = drafter.config.taps, target.norm.weight  # `like` lends its dtype and device


def show(ids: list[int]) -> str:
    return " ".join(repr(model.tokenizer.decode([token])) for token in ids)


# %% [markdown]
# ## 1. Checking is cheaper than writing (§3, Eq. 1)
# A plain step reads every weight to gain one token. A pass over k tokens reads them once too, so it
# costs far less than k steps. If something cheap could guess those tokens, one pass would check
# them.

# %%
prompt = model.encode("Write a Python function that checks whether a number is prime.")
text = prompt + model.tokenizer.encode("Here is a Python function that checks whether a")
a, cache = len(text), Cache(target.config, len(text) + 32, like)
hidden, features = target(torch.tensor([text]), *causal(0, a, like.device), cache, taps)
anchor = int(target.lm_head(hidden[0, -1]).argmax())  # the newest token: chosen, but not yet read
print(f"1. After {show(text[-4:])}, a plain step gives {show([anchor])}.")


def choices(ids: list[int], start: int = a) -> list[int]:
    """One pass of the target over tokens that stand from `start` on: its choice after each."""
    hidden, _ = target(torch.tensor([ids]), *causal(start, start + len(ids), like.device), cache)
    return target.lm_head(hidden[0]).argmax(-1).tolist()


for k in (1, 2, 4, 8, 16):
    seconds = min(timeit.repeat(partial(choices, [anchor] * k), number=1, repeat=9))
    print(f"   a pass over {k:2} takes {1000 * seconds:5.1f} ms, {1000 * seconds / k:4.1f} a token")

# %% [markdown]
# ## 2. A block of masks (§4.1)
# The drafter is given a block of B tokens, [anchor, MASK, …, MASK], and fills all B - 1 *slots* in
# one pass. No slot knows what another will choose, so the later ones hedge between several ways
# that the text could go.


# %%
def guess(drafter: Drafter, features: torch.Tensor, anchor: int) -> torch.Tensor:
    """The logits (B - 1, vocabulary) of the block that follows a text with these features."""
    config, S = drafter.config, features.shape[1]
    context = drafter.inject(features, torch.arange(S))  # each draft layer's keys and values
    attend = Mask(config, block_mask(position := torch.tensor([[S]]), S, config.block), like.dtype)
    hidden = drafter(target, torch.tensor([[anchor]]), position, context, attend)
    return target.lm_head(hidden[0, 0].detach())


def print_slots(logits: torch.Tensor) -> None:
    for slot, (chances, ids) in enumerate(zip(*logits.softmax(-1).topk(3), strict=True), 1):
        best = (f"{p:4.0%} {show([int(i)]):14}" for p, i in zip(chances, ids, strict=True))
        print(f"   slot {slot}", *best)


print(f"\n2. The three likeliest tokens of each slot after {show([anchor])}:")
print_slots(logits := guess(drafter, features, anchor))

# %% [markdown]
# ## 3. What KV injection is for (§4.1, A.3)
# The drafter never reads the text. It knows it only by the *features*, the outputs of a few of the
# target's layers. They become extra keys and values in every draft layer (`InjectedAttention`), so
# a small network borrows the target's understanding. Zero them, and it has only the anchor to go
# on.

# %%
print(f"\n3. The same, with the features {tuple(features.shape)} zeroed:")
print_slots(guess(drafter, torch.zeros_like(features), anchor))

# %% [markdown]
# ## 4. The training mask (§4.2)
# Training puts many blocks through one pass, and each must see just what it would when decoding:
# the features before its anchor, and all of itself. The anchor's own features would give the next
# token away, and do not exist yet when decoding. Another block's anchor could be one of its
# answers.

# %%
print("\n4. Keys: 8 positions of context, then blocks of 3 that are anchored at 2, 5 and 7.")
for row, sees in enumerate(block_mask(torch.tensor([[2, 5, 7]]), 8, 3)[0].tolist()):
    marks = ("| " * (key in (8, 11, 14)) + ".x"[seen] for key, seen in enumerate(sees))
    print(f"   block {row // 3 + 1}, {'MASK  ' if row % 3 else 'anchor'} ", *marks)

# %% [markdown]
# ## 5. Verify and accept (§3)
# One pass gives the target's choice after the anchor and after each draft. Each is what plain
# decoding would write, provided that the drafts before it were right. So the round gains the
# choices up to and including the first that differs from its draft. τ is the mean of that gain.
#
# The rejected drafts stay in the cache, and need no rollback: row i holds position i, the next pass
# writes over its own rows, and the mask hides all later ones.

# %%
drafts = logits.argmax(-1).tolist()
own = choices([anchor, *drafts])
kept = next((k for k, draft in enumerate(drafts) if draft != own[k]), len(drafts))
print(f"\n5. drafts  {show(drafts)}\n   choices {show(own)}\n   gained  {show(own[: kept + 1])}")
cache.store[..., a + kept + 1 :, :].normal_(std=100)  # far worse than rejected drafts
afresh = target.logits(torch.tensor([[*text, anchor, *own[: kept + 1]]]))[0, -1].argmax()
print(f"   Next, with junk in the cache: {show(choices([own[kept]], a + kept + 1))}.")
print(f"   Next, with no cache at all:   {show([int(afresh)])}.")

# %% [markdown]
# ## 6. At a temperature (Leviathan et al., arXiv 2211.17192)
# `speculate` draws a draft x from the drafter's q, and keeps it with probability min(1, p(x) /
# q(x)). Otherwise it draws from max(0, p - q). The result follows the target's p, however poor q
# is, and a draft is kept with probability Σ min(p, q). DFlash's paper drafts q's best token
# instead, which is the same rule for a q that is sure: it keeps p(that token).

# %%
start = model.tokenizer.encode("My favourite")
plain = Decoder(target, None, Sampler(temperature=1.0, top_k=2))
histograms = [Counter[str](), Counter[str]()]
for seed in range(DRAWS):
    alone = [token for gained in plain.generate(start, 2, seed) for token in gained.tokens]
    other = sum(speculate(target, drafter, start, 2, temperature=1.0, top_k=2, seed=seed), [])
    histograms[0][show(alone)] += 1
    histograms[1][show(other)] += 1
print(f"\n6. Two tokens after {show(start)}, {DRAWS} times: plainly, and by `speculate`.")
for pair, _ in (histograms[0] + histograms[1]).most_common():
    print(f"   {pair:28}", *(f"{h[pair]:4} {'#' * (24 * h[pair] // DRAWS):24}" for h in histograms))


def along(drafter: Drafter, prompt: list[int], response: list[int]) -> torch.Tensor:
    """`guess`, (anchors, B - 1, vocabulary), with each token of the response as the anchor."""
    ids = torch.tensor([prompt + response])
    _, features = target(ids, *causal(0, ids.shape[1], like.device), None, drafter.config.taps)
    anchors = enumerate(response, len(prompt))
    return torch.stack([guess(drafter, features[:, :at], token) for at, token in anchors])


story = model.encode("Tell me a story.")
told = sum(speculate(target, drafter, story, TOKENS, temperature=1.0), [])
p = target.logits(torch.tensor([story + told]))[0, len(story) :].softmax(-1)
q = along(drafter, story, told)[:, 0].softmax(-1)
print(f"   In a story, min(1, p/q) keeps {p.minimum(q).sum(1).mean():.0%} of the first drafts,")
print(f"   and the paper's rule {p.gather(1, q.argmax(1, keepdim=True)).mean():.0%}.")

# %% [markdown]
# ## 7. DFlash and DFlare (DFlash §4.1; DFlare, arXiv 2606.02091)
# DFlash fuses the taps with one matrix, and every draft layer gets the same result. DFlare changes
# three things. Each layer has its own softmax mix of the taps (`Drafter.fuse`), so that an added
# layer sees more. The context has its own W_k and W_v (`InjectedAttention.inject`), as
# features are not like a block's states. And later slots weigh more as training goes on
# (`slot_weights`), since they only count once the early ones are right. The bundled drafter is a
# DFlare. Its first layer began with half its mix on the first tap, and has moved to deep ones.

# %%
dflash = Drafter(replace(drafter.config, flare=False))
print(f"\n7. DFlash fuses with {dflash.fc.weight.numel():,} weights. DFlare's mixes are:")
print("   target layer ", *(f"{tap:4}" for tap in taps))
print("   its norm     ", *(f"{size:4.0f}" for size in features[0].norm(dim=-1).median(0).values))
for layer, shares in enumerate(drafter.layer_fusion_weights.softmax(-1)):
    print(f"   draft layer {layer}", *(f"{share:4.0%}" for share in shares))
for name, each in (("DFlash", dflash), ("DFlare", drafter)):
    same = (contexts := each.fuse(features))[0].equal(contexts[-1])
    print(f"   {name}'s first and last layers get the same context: {same}")

# %% [markdown]
# ## 8. Train a drafter (§4.2, Eq. 4)
# It learns from the target's own responses, as those are what it will have to guess. A minute is
# enough only for one narrow kind of prompt. τ is measured on prompts that it has not seen.
#
# Slot accuracy is not τ. A draft counts only if all before it were right, which is why Eq. 4 weighs
# slot k by exp(-(k - 1) / γ). And rounds do not begin at random tokens: most begin just after a
# miss.

# %%
verbs, things = ("sorts", "reverses", "copies", "prints", "splits"), ("list", "string", "tuple")
tasks = [f"{verb} a {thing}" for verb in verbs for thing in things]
asked = [model.encode(f"Write a Python function that {task}.") for task in tasks]
samples = [(x, sum((r.tokens for r in model.rounds(x, max_new_tokens=TOKENS)), [])) for x in asked]
held_out, samples = samples[::7], [x for i, x in enumerate(samples) if i % 7]


def tau(drafter: Drafter) -> float:
    answers = (list(speculate(target, drafter, prompt, TOKENS)) for prompt, _ in held_out)
    return statistics.mean(len(gained) for rounds in answers for gained in rounds[1:])


torch.manual_seed(0)
student = Drafter(replace(drafter.config, layers=1, block=5))
print(f"\n8. A new drafter has τ {tau(student):.2f}.")
for step, loss in enumerate(train_drafter(target, student, samples, STEPS), 1):
    if step % (STEPS // 3) == 0:
        print(f"   step {step:3}: loss {loss:5.2f}, τ {tau(student):.2f}")
graded = []
for x, y in held_out:
    labels = torch.tensor(y[1:]).unfold(0, 4, 1)  # the four tokens after each anchor
    graded.append(along(student, x, y[:-4]).argmax(-1) == labels)
hits = torch.cat(graded).float()  # (anchors, slots)
for title, share in (("right", hits.mean(0)), ("and all before it", hits.cumprod(1).mean(0))):
    print(f"   {title:17}", *(f"{x:4.0%}" for x in share), f" 1 + their sum: {1 + share.sum():.2f}")

# %% [markdown]
# A drafter in memory decodes as any other does, and one call saves it for `sample.py --drafter`.

# %%
mine = load(drafter=student, device="cpu")
answer = mine.answer("Write a Python function that reverses a tuple.", max_new_tokens=TOKENS)
with tempfile.TemporaryDirectory() as folder:  # to keep it, name one of your own
    mine.save_drafter(folder)
    saved = sorted(path.name for path in Path(folder).iterdir())
print(f"   With sample.py's trees and lookup, τ is {answer.tau:.2f}. It is saved as", *saved)

# %% [markdown]
# ## 9. Exercises
# Run the check, in the repository's folder. Guess, make the edit, check again, and undo it. Once
# you have trained a drafter of your own, add `--drafter bundled` to sample.py and bench.py.
#
# 1. In `speculate`, keep every draft. What becomes of τ, and of the column "identical"?
#    `python bench.py --methods reference --max-new-tokens 32`
# 2. In `speculate`, verify only the first three drafts. τ must fall. Must tokens/s?
#    `python bench.py --methods reference paper --max-new-tokens 32`
# 3. In `speculate`, draw from p itself after a miss. Which tokens then come too often?
#    `./run.sh test -k speculate_samples` should now fail.
# 4. In `drafter.sees`, show only the position just before the anchor. Does the text change? τ?
#    `python sample.py --reference --prompt "Write a Python function that sorts a list."`
# 5. In `train.slot_weights`, give all slots one weight. What share of it did cell 8's last have?
#    `python docs/tour.py`
# 6. Multiply cell 7's shares by the taps' norms. What has each of DFlare's layers learned to read?
#    Would each do as well on the other's mix? Swap them, in `Drafter.fuse`, and see.
#    `python sample.py --reference --prompt "Write a Python function that sorts a list."`
#
# ## Answers
# `git apply docs/exercises/1.diff` makes the first edit, and so on. The tests check each answer.
#
# 1. τ is the whole block, 8, and no answer is the target's any more.
# 2. τ falls to under 4. On a CPU, tokens/s may well rise: cell 1 shows what a pass over 8 costs.
# 3. Those that the drafter favours, where q > p. Kept drafts give them their whole p already.
# 4. The text stays, since no drafter can change it. τ falls by over a third.
# 5. 8% at first and 15% at the end, where it now has 25%. It counts only after three hits in a row.
# 6. The first takes over two thirds from layers 20 and 24, which are close to the next token. The
#    second reads widely, and it alone takes over a tenth from layer 1, which is close to the token
#    itself. Swapped, τ falls, as each layer has learned to read its own.
