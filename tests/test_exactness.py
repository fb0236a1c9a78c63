"""Whatever is drafted, the output is the target's own."""

import inspect
import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers import (
    Scripted,
    forward,
    greedy,
    tiny_drafter,
    tiny_eagle,
    tiny_extras,
    tiny_target,
    tokens,
)

import speculative
from baselines.small_model import SmallModel
from baselines.stepwise import StepChain, StepTree
from beyond.pace import Costs, Pacer
from beyond.trees import TreeProposer
from sampler import Sampler
from speculative import Decoder, Proposer

PROMPT = [3, 1, 4, 1, 2]
KINDS = ["chain", "tree", "tree with extras", "paced tree", "lookup"]
KINDS += ["eagle chain", "eagle tree", "small chain", "small paced tree"]


def proposer(kind, target, block=4, **options):
    pacer = Pacer(Costs(0.1, 0.01, {1: 1.0, 2: 1.02, 4: 1.1, 8: 1.3})) if "paced" in kind else None
    if kind.startswith(("eagle", "small")):
        V = target.config.vocab_size
        drafter = tiny_eagle(target, block) if "eagle" in kind else SmallModel(tiny_target(V), V)
        drafter.config = replace(drafter.config, block=block)
        return (
            StepChain(target, drafter)
            if "chain" in kind
            else StepTree(target, drafter, size=8, pacer=pacer)
        )
    drafter = tiny_drafter(target, block, **options)
    if kind == "chain":
        return Proposer(target, drafter)
    if pacer:
        return TreeProposer(target, drafter, tiny_extras(drafter), 8, pacer)
    extras = tiny_extras(drafter) if "extras" in kind else None
    return TreeProposer(target, None if kind == "lookup" else drafter, extras, 12)


@pytest.mark.parametrize("block", [2, 5, 16])
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_with_a_random_drafter(kind, block):
    target = tiny_target(8)
    rounds = list(Decoder(target, proposer(kind, target, block)).generate(PROMPT, 48))
    assert [t for r in rounds for t in r.tokens] == greedy(target, PROMPT, 48)
    assert "chain" in kind or any(r.drafted for r in rounds)


@pytest.mark.parametrize("block", [2, 3, 8, 16])
def test_always_right_and_always_wrong(block):
    target = tiny_target()
    answer = greedy(target, PROMPT, 1 + 3 * block)
    assert len(set(answer)) > 3
    for shift, gains in ((0, [block] * 3), (1, [1] * 3 * block)):
        script = Scripted([(token + shift) % 32 for token in PROMPT + answer], block)
        rounds = list(Decoder(target, script).generate(PROMPT, len(answer)))
        assert [t for r in rounds for t in r.tokens] == answer
        assert [len(r.tokens) for r in rounds[1:]] == gains


def enumerated(target, sampler):
    """The probability of each three tokens, from the definitions."""

    def step(text):
        logits = forward(target, text)[0][-1]
        for t in set(text):
            logits[t] *= sampler.repetition_penalty ** (1 if logits[t] < 0 else -1)
        p = (logits / sampler.temperature).softmax(-1).tolist()
        ranked = sorted(range(5), key=lambda t: -p[t])[: sampler.top_k or 5]
        total, kept = sum(p[t] for t in ranked), []
        for token in ranked:
            if sum(p[t] for t in kept) / total < sampler.top_p and p[token] >= sampler.min_p * max(
                p
            ):
                kept.append(token)
        return {t: p[t] / sum(p[k] for k in kept) for t in kept}

    joint = {(): 1.0}
    for _ in range(3):
        joint = {
            (*x, t): w * p for x, w in joint.items() for t, p in step(PROMPT + list(x)).items()
        }
    return joint


def fits(decoder, joint, draws=600):
    """Pearson's test with rare outcomes pooled, at about four standard deviations."""
    draw = decoder if callable(decoder) else lambda index: tokens(decoder, PROMPT, 3, 0, index)
    seen = Counter(tuple(draw(index)) for index in range(draws))
    cells = [(seen[x], draws * p) for x, p in joint.items() if draws * p >= 5]
    cells.append((draws - sum(n for n, _ in cells), draws - sum(e for _, e in cells)))
    statistic = sum((n - e) ** 2 / e for n, e in cells if e > 1e-6)
    return seen.keys() <= joint.keys() and statistic < len(cells) + 4 * (2 * len(cells)) ** 0.5


@pytest.mark.parametrize(
    "sampler", [Sampler(1.5), Sampler(1.0, top_k=3), Sampler(2.0, top_p=0.7), Sampler(2.0, 4, 0.8)]
)
def test_the_joint_distribution_is_the_targets(sampler):
    target = tiny_target(5, layers=2)
    chain = Scripted(PROMPT + greedy(target, PROMPT, 4), 3)
    assert fits(Decoder(target, chain, sampler, 16), enumerated(target, sampler))


def test_the_joint_distribution_with_min_p_and_a_penalty_in_a_tree(monkeypatch):
    monkeypatch.setitem(globals(), "PROMPT", [3, 3])  # so that a path's own tokens matter
    target, sampler = tiny_target(5, layers=2), Sampler(2.0, min_p=0.25, repetition_penalty=3.0)
    tree = TreeProposer(target, tiny_drafter(target, 3), size=8, use_lookup=False)
    decoder = Decoder(target, tree, sampler, 16)
    assert fits(decoder, enumerated(target, sampler), 400)
    assert not fits(decoder, enumerated(target, replace(sampler, repetition_penalty=1)), 100)


@pytest.mark.parametrize("kind", ["eagle tree", "small paced tree"])
def test_the_joint_distribution_where_drafts_see_the_noise(kind):
    target, sampler = tiny_target(5, layers=2), Sampler(2.0, 4, 0.9)
    assert fits(
        Decoder(target, proposer(kind, target, 2), sampler, 16), enumerated(target, sampler), 300
    )


def test_the_joint_distribution_with_a_tree_and_with_a_biased_rule(monkeypatch):
    target, sampler = tiny_target(5, layers=2), Sampler(2.0, 4, 0.9)
    joint = enumerated(target, sampler)
    tree = TreeProposer(target, tiny_drafter(target, 3), size=4, use_lookup=False)
    assert fits(Decoder(target, tree, sampler, 16), joint)

    # Biased: one time in five, the first draft is accepted whatever the target drew.
    honest, rng = speculative.accept, random.Random(0)

    def lenient(draft, ancestors, choices):
        if rng.random() < 0.2:
            choices[0] = draft.tokens[1]
        return honest(draft, ancestors, choices)

    monkeypatch.setattr(speculative, "accept", lenient)
    chain = Scripted(PROMPT + greedy(target, PROMPT, 4), 3)
    assert not fits(Decoder(target, chain, sampler, 16), joint)


@pytest.mark.parametrize("kind", KINDS)
def test_a_seeded_sample_does_not_depend_on_the_drafts(kind):
    target, sampler = tiny_target(8), Sampler(0.9, 6, 0.95, 0.01, 1.3)
    plain, drafting = (
        Decoder(target, None, sampler),
        Decoder(target, proposer(kind, target), sampler),
    )
    answers = [tokens(plain, PROMPT, 30, *key) for key in ((0, 0), (0, 1), (1, 0))]
    assert answers == [tokens(drafting, PROMPT, 30, *key) for key in ((0, 0), (0, 1), (1, 0))]
    assert len(set(map(tuple, answers))) == 3


class Forked(Scripted):
    """The script's chain, behind a wrong first child of the anchor."""

    def propose(self, text, length, keys):
        chain = super().propose(text, length, keys)
        drafts = torch.cat([chain.tokens[:1], chain.tokens[1:2] ^ 1, chain.tokens[1:-1]])
        return chain._replace(tokens=drafts, parents=chain.parents * (keys[: self.size] != 2))


@pytest.mark.parametrize("script", [lambda text: Scripted(text, 4), lambda text: Forked(text, 5)])
def test_a_stop_token_at_each_slot_with_each_cap(script):
    while len(set(answer := greedy(target := tiny_target(512), PROMPT, 10))) < 10:
        pass  # until each token can be the first stop
    decoder = Decoder(target, script(PROMPT + answer))
    for stop, cap in itertools.product(range(10), range(10)):
        target.config = replace(target.config, stop_ids=(answer[stop],))
        rounds = list(decoder.generate(PROMPT, cap))
        assert [t for r in rounds for t in r.tokens] == answer[: min(cap, stop + 1)]
        assert all(0 <= r.drafted <= len(r.tokens) > 0 for r in rounds)
    assert [len(r.tokens) for r in rounds] == [1, 4, 4]


def test_a_stop_id_in_the_prompt_or_a_rejected_draft_stops_nothing():
    target = tiny_target(512, stop_ids=(PROMPT[0],))
    answer = greedy(target, PROMPT, 12)
    assert len(answer) == 12
    assert tokens(Decoder(target, Scripted([PROMPT[0]] * 20, 4)), PROMPT, 12) == answer


@pytest.mark.parametrize("kind", ["chain", "tree with extras"])
def test_the_mask_id_is_a_token_like_any_other(kind):
    target = tiny_target(8)
    answer = greedy(target, PROMPT, 30)
    commonest, last = Counter(answer).most_common(1)[0][0], list(dict.fromkeys(answer))[-1]
    assert tokens(Decoder(target, proposer(kind, target, mask_id=commonest)), PROMPT, 30) == answer
    target.config = replace(target.config, stop_ids=(last,))
    stopped = tokens(Decoder(target, proposer(kind, target, mask_id=last)), PROMPT, 30)
    assert stopped == answer[: answer.index(last) + 1]


@pytest.mark.parametrize("kind", KINDS)
def test_no_state_survives_between_prompts(kind):
    target = tiny_target()
    decoder = Decoder(target, proposer(kind, target))
    first, _, again = (list(decoder.generate(p, 24)) for p in (PROMPT, list(range(30)), PROMPT))
    assert first == again


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_may_end_exactly_at_the_limit(kind):
    target = tiny_target(context=16)
    decoder = Decoder(target, proposer(kind, target, block=8), capacity=16)
    assert tokens(decoder, PROMPT, 11) == greedy(target, PROMPT, 11)
    with pytest.raises(ValueError, match="16 tokens"):
        tokens(decoder, PROMPT, 12)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "lookup"])
def test_a_drafter_that_overflows_is_reported_and_harmless(kind):
    target = tiny_target()
    broken = proposer(kind, target)
    getattr(broken.drafter, "model", broken.drafter).norm.weight.fill_(float("nan"))
    rounds = list(Decoder(target, broken).generate(PROMPT, 12))
    assert [t for r in rounds for t in r.tokens] == greedy(target, PROMPT, 12)
    assert not rounds[1].finite


def test_a_long_prompt_is_read_in_chunks_with_one_row_of_logits(monkeypatch):
    monkeypatch.setattr(speculative, "PREFILL_CHUNK", 7)
    target, prompt, rows = tiny_target(), list(range(30)), []
    answer = greedy(target, prompt, 6)
    target.lm_head.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    assert tokens(Decoder(target, proposer("chain", target)), prompt, 6) == answer
    assert rows[0] == 1


@pytest.mark.parametrize("flare", [False, True])
@pytest.mark.parametrize("block", [2, 4, 7])
def test_the_papers_function_has_the_decoders_tokens_and_rounds(block, flare):
    longest = 0
    for stop_ids, count in itertools.product([(), (), (1,), (2, 3)], [0, 1, 2, 9, 20, 30]):
        target = tiny_target(4, stop_ids=stop_ids)
        drafter = tiny_drafter(target, block, flare)
        rounds = Decoder(target, Proposer(target, drafter)).generate(PROMPT[:2] + [0], count)
        found = list(speculative.speculate(target, drafter, PROMPT[:2] + [0], count))
        assert found == [gained.tokens for gained in rounds]
        longest = max([longest, *map(len, found)])
    assert longest > 1


def test_a_second_text_makes_the_first_raise():
    decoder = Decoder(target := tiny_target(), proposer("chain", target))
    first, second = decoder.generate(PROMPT, 9), decoder.generate([7, 8], 9)
    next(first)
    answer = next(second).tokens
    with pytest.raises(RuntimeError, match="newer text"):
        next(first)
    assert answer + [t for r in second for t in r.tokens] == greedy(target, [7, 8], 9)


def sampled_by(speculate, sampler):
    """Three tokens by a seed, and their true distribution. The drafter is a poor one."""
    target = tiny_target(5, layers=2)
    drafter, settings = tiny_drafter(target, 3), (sampler.temperature, sampler.top_k, sampler.top_p)

    def draw(seed):
        return sum(speculate(target, drafter, PROMPT, 3, *settings, seed), [])

    return draw, enumerated(target, sampler)


@pytest.mark.parametrize("sampler", [Sampler(1.5), Sampler(2.0, 3, 0.9)])
def test_speculate_samples_as_the_target_does(sampler):
    assert fits(*sampled_by(speculative.speculate, sampler))


@pytest.mark.parametrize(
    "right, wrong",
    [("(p[k] - q[k]).clamp", "p[k].clamp"), (">= p[k, x] / q[k, x]", ">= 1")],
    ids=["no residual", "always accept"],
)
def test_a_mistake_in_the_rule_would_be_noticed(right, wrong):
    source = inspect.getsource(speculative.speculate)
    assert source.count(right) == 1
    exec(source.replace(right, wrong), names := dict(vars(speculative)))
    assert not fits(*sampled_by(names["speculate"], Sampler(1.5)), 200)


def test_speculate_survives_a_broken_drafter_and_a_tiny_temperature():
    drafter = tiny_drafter(target := tiny_target())
    drafter.norm.weight.fill_(float("nan"))
    for temperature in (0, 1e-60):
        found = speculative.speculate(target, drafter, PROMPT, 9, temperature)
        assert sum(found, []) == greedy(target, PROMPT, 9)
    target.norm.weight.fill_(float("nan"))
    with pytest.raises(FloatingPointError):
        next(speculative.speculate(target, drafter, PROMPT, 9))
