"""Trees, lookup and pacing, against brute force."""

import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import (
    CPU,
    REFERENCE,
    forward,
    greedy,
    recorded,
    reference,
    tiny_drafter,
    tiny_extras,
    tiny_target,
    tokens,
)

import sample
from beyond import calibrate, engine, lookup, trees
from beyond.pace import Costs, Pacer
from beyond.trees import TreeProposer
from sampler import Sampler
from speculative import Decoder, Draft, Proposer, Round, accept, ancestry
from trainer.scale import loss_and_hits

PROMPT = [3, 1, 4, 1, 2, 3, 1]


def paths(tokens, parents):
    found = [()]
    for token, parent in zip(tokens[1:], parents[1:], strict=True):
        found.append((*found[parent], token))
    return found


def random_tree(rng, size):
    return [0] + [rng.choice([i, rng.randint(0, i)]) for i in range(size - 1)]


def test_accept_finds_the_longest_right_path_of_any_tree():
    rng = random.Random(0)
    for _ in range(200):
        size = rng.randint(1, 20)
        parents = random_tree(rng, size)
        drafts, choices = ([rng.randrange(2) for _ in range(size)] for _ in range(2))
        chains = paths(range(size), parents)
        right = [c for c in chains if all(drafts[i] == choices[parents[i]] for i in c)]
        draft = Draft(torch.tensor(drafts), torch.tensor(parents), None)
        path, count = accept(draft, ancestry(draft.parents), torch.tensor(choices))
        assert count == 1 + max(map(len, right)) and path[0] == 0
        assert tuple(path[1:count].tolist()) in right


def test_a_nodes_logits_are_those_of_its_path_decoded_plainly():
    target, seen = tiny_target(6), []
    drafter = tiny_drafter(target)
    decoder = Decoder(target, TreeProposer(target, drafter, tiny_extras(drafter), 12))
    hook = target.lm_head.register_forward_hook(lambda _, x, y: seen.append(y))
    rounds = list(decoder.generate(PROMPT, 16))
    hook.remove()
    text = PROMPT + rounds[0].tokens
    for gained, logits in zip(rounds[1:], seen[1:], strict=True):
        for path, row in zip(paths(gained.draft, gained.parents), logits, strict=True):
            torch.testing.assert_close(row, forward(target, text + list(path))[0][-1])
        text += gained.tokens
    assert any(r.drafted and r.tokens[0] != r.draft[1] for r in rounds)  # rows had to move


@pytest.mark.parametrize("with_head", [False, True])
@pytest.mark.parametrize("size", [2, 5, 12])
def test_the_tree_holds_the_most_probable_prefixes(size, with_head):
    target = tiny_target(5)
    drafter = tiny_drafter(target, block=4)
    extras = tiny_extras(drafter) if with_head else None
    proposer = TreeProposer(target, drafter, extras, size, use_lookup=False, width=min(size, 5))
    decoder, keys = Decoder(target, proposer), torch.arange(32)
    anchor = int(decoder.prefill(PROMPT))
    hidden = proposer.fill_block(decoder.text, decoder.length, keys)

    def probability(path):  # between them, the prompt and the vocabulary hold all five tokens
        h = hidden[: len(path)]
        h = extras.head(h, target.embed_tokens(torch.tensor([anchor, *path[:-1]]))) if extras else h
        return math.prod(target.lm_head(h).softmax(-1)[range(len(path)), path].tolist())

    every = [p for n in (1, 2, 3) for p in itertools.product(range(5), repeat=n)]
    best = sorted(every, key=probability, reverse=True)[: size - 1]
    draft = proposer.propose(decoder.text, decoder.length, keys)
    assert paths(draft.tokens.tolist(), draft.parents.tolist())[1:] == best


@pytest.mark.parametrize("seed", range(3))
def test_the_search_ranks_paths_as_the_heads_loss_does(seed):
    """So training and decoding agree on lookup's votes, and training sees nothing of the future."""
    target, rng = tiny_target(5), random.Random(seed)
    drafter, prompt = tiny_drafter(target, block=4), [rng.randrange(5) for _ in range(14)]
    extras = tiny_extras(drafter)
    extras.vocabulary, at = torch.arange(5), torch.arange(14, 18)[None, None]
    proposer = TreeProposer(target, drafter, extras, 14, width=25, lookup_depth=3)
    decoder, keys = Decoder(target, proposer), torch.arange(32)
    anchor = int(decoder.prefill(prompt))
    hidden = proposer.fill_block(decoder.text, decoder.length, keys)[None, None]

    def loss(path):
        text = torch.tensor([[*prompt, anchor, *path, *rng.choices(range(5), k=6)]])

        def judge(h):
            return loss_and_hits(h, target.lm_head.weight, None, text[None, :, 15:18])[0]

        losses = extras.head.losses(hidden, text, target.embed_tokens(text), at, judge)
        return float(losses[0, 0, : len(path)].sum())

    every = [p for n in (1, 2, 3) for p in itertools.product(range(5), repeat=n)]
    draft = proposer.propose(decoder.text, decoder.length, keys)
    assert paths(draft.tokens.tolist(), draft.parents.tolist())[1:] == sorted(every, key=loss)[:13]


def test_match_lengths_follow_their_definition():
    rng = random.Random(0)

    def expected(text, known):
        def common(j):
            pairs = zip(reversed(text[:j]), reversed(text), strict=False)
            return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

        return [min(common(j), lookup.LONGEST) if j < known else 0 for j in range(48)]

    for _ in range(50):
        text = [rng.randrange(2) for _ in range(rng.randint(1, 6))] * rng.randint(1, 6)
        buffer, keys = torch.tensor(text + [1] * (48 - len(text))), torch.arange(48)
        length = torch.tensor([len(text) - 1])
        matches = lookup.match_lengths(buffer, length, keys)
        assert matches[0].tolist() == expected(text, len(text))
        token = rng.randrange(2)
        grown = lookup.extend(
            matches, torch.tensor([token]), buffer.masked_fill(keys >= length, -1)
        )
        assert grown[0].tolist() == expected([*text, token], len(text))


def test_lookup_copies_a_token_from_outside_the_draft_vocabulary():
    target = tiny_target()
    drafter = tiny_drafter(target)
    proposer = TreeProposer(target, drafter, tiny_extras(drafter), 8)  # knows even tokens only
    decoder, text = Decoder(target, proposer), [5, 7, 9, 11, 13, 15, 17, 19, 21, 23] * 2
    decoder.prefill(text[:-4])
    decoder.text[decoder.length] = text[-4]
    draft = proposer.propose(decoder.text, decoder.length, torch.arange(32))
    assert (19, 21) in paths(draft.tokens.tolist(), draft.parents.tolist())


COSTS = Costs(0.15, 0.0, {1: 1.0, 2: 1.1, 4: 1.3, 8: 2.0})


def test_the_pacer_verifies_what_pays():
    sizes = [Pacer(COSTS).choose_size(torch.tensor([1.0] + [p] * 7)) for p in (0.01, 0.14, 0.9)]
    assert sizes == [1, 4, 8]


@pytest.mark.parametrize("chance", [0.0, 0.1, 0.3, 0.9])
def test_the_pacer_loses_little_whatever_the_drafter_does(chance):
    """A drafter that is sure of itself, and right only by chance."""
    pacer, rng, last, cost, gained = Pacer(COSTS), random.Random(0), None, 0.0, 0
    while gained < 1000:
        if pacer.worth_drafting(last):
            size = pacer.choose_size(torch.ones(8))
            kept = len(list(itertools.takewhile(lambda _: rng.random() < chance, range(size - 1))))
            last, cost = Round([0] * (kept + 1), kept, [0] * size), cost + 0.15 + COSTS.verify[size]
        else:
            last, cost = Round([0]), cost + 1
        gained += len(last.tokens)
    assert cost <= 1.02 * gained
    assert chance < 0.9 or cost < gained / 2


@pytest.mark.parametrize("copied, rests", [(0, False), (1, False), (3, True)])
def test_the_drafter_earns_nothing_by_what_lookup_had(copied, rests):
    pacer, gained = Pacer(COSTS), Round([0] * 4, 3, [0] * 4)
    assert (not all(pacer.worth_drafting(gained, copied) for _ in range(20))) == rests


def test_lookup_could_have_copied_what_goes_on_a_pair_of_the_text():
    drafts = [2, 3], [2, 4, 3], [3, 1], [2, 3, 1, 2], []
    assert [lookup.copied([1, 2, 3, 1], each) for each in drafts] == [2, 1, 0, 4, 0]


def test_the_stand_in_fits_the_decoder_and_never_passes_by_a_users_own_search(monkeypatch):
    class Own(TreeProposer):
        def propose(self, *arguments):
            return self.search(*arguments)

    monkeypatch.setattr(engine.Engine, "costs", lambda *_: COSTS)
    target = tiny_target(dtype=torch.float32)
    made = engine.Engine(CPU, target, tiny_drafter(target), None, Sampler(), 64)
    narrow = made.paced(width=1)
    assert narrow.proposer.stand_in.size == narrow.size < 16
    made.drafter.proposers = Proposer, Own
    assert (own := made.paced()).proposer.stand_in is None
    assert tokens(own, PROMPT, 24) == tokens(narrow, PROMPT, 24) == greedy(target, PROMPT, 24)


def test_the_drafter_catches_up_after_plain_steps():
    class Lazy(Proposer):
        def worth_drafting(self, last, turns=itertools.count()):  # noqa: B008
            return next(turns) % 4 == 3

    target = tiny_target(512)
    drafter = tiny_drafter(target)

    def drafts(kind):
        rounds = list(Decoder(target, kind(target, drafter)).generate(PROMPT, 25))
        starts = itertools.accumulate(len(r.tokens) for r in rounds)
        return {at: r.draft for at, r in zip(starts, rounds[1:], strict=False) if r.draft}

    lazy, eager = drafts(Lazy), drafts(Proposer)
    shared = lazy.keys() & eager.keys()
    assert len(shared) >= 4 and all(lazy[at] == eager[at] for at in shared)


@pytest.mark.parametrize("level, whole", [(0.01, True), (0.5, False)])
def test_a_dear_search_goes_without_the_head(monkeypatch, level, whole):
    monkeypatch.setattr(engine, "time_sizes", lambda *_: [0.15, level, 0.0, 1.0, 1.1, 1.2, 1.3])
    target = tiny_target(dtype=torch.float32)
    drafter = tiny_drafter(target)
    decoder = engine.Engine(CPU, target, drafter, tiny_extras(drafter), Sampler(), 32).default()
    assert bool(decoder.proposer.head) == whole and decoder.proposer.use_lookup
    assert tokens(decoder, PROMPT, 8) == greedy(target, PROMPT, 8)


def test_drafts_that_see_the_noise_are_accepted_more_often(monkeypatch):
    (target, drafter), prompt = reference("dflare"), recorded()[0]["prompt_ids"]
    decoder, found = Decoder(target, TreeProposer(target, drafter, size=4), Sampler(1.0)), []
    for weight in (0, trees.NOISE_WEIGHT):
        monkeypatch.setattr(trees, "NOISE_WEIGHT", weight)
        found.append([r.tokens for seed in range(4) for r in decoder.generate(prompt, 48, seed)])
    assert sum(found[0], []) == sum(found[1], []) and len(found[1]) < 0.95 * len(found[0])


@pytest.mark.parametrize("window", [1, 4, 12, 0])
def test_a_window_equals_a_text_that_begins_there(window):
    target = tiny_target()
    extras = tiny_extras(drafter := tiny_drafter(target))
    text, features = (
        torch.randint(32, (16,)),
        torch.randn(1, 9, len(drafter.config.taps), target.config.width),
    )

    def block(proposer, start):  # RoPE knows only distances, so the rest may move to the front
        proposer.allocate(16)
        proposer.observe(features[:, start:], torch.arange(9 - start))
        return proposer.fill_block(text[start:], torch.tensor([9 - start]), torch.arange(16))

    extras.window = window
    expected = block(Proposer(target, drafter), 9 - window if 0 < window < 9 else 0)
    torch.testing.assert_close(
        block(TreeProposer(target, drafter, extras), 0), expected, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("second_row", [0, 0.8])  # torch's own kernels have such a step
def test_noisy_timings_give_smooth_and_rising_costs(second_row):
    sizes, rng, errors = calibrate.CPU_SIZES, random.Random(0), []
    true = torch.tensor([1 + second_row * (n > 1) + 0.15 * max(0, n - 4) for n in sizes])
    assert calibrate._smoothed(sizes, true.tolist()) == pytest.approx(true.tolist(), rel=0.02)
    for _ in range(20):
        timed = true * torch.tensor([rng.gauss(1, 0.1) for _ in sizes])
        fitted = torch.tensor(calibrate._smoothed(sizes, timed.tolist()))
        slopes = fitted.diff() / torch.tensor(sizes).diff()
        assert (slopes >= 0).all() and (slopes[1:].diff() >= -1e-5).all()
        errors.append([(found / true - 1).square().mean() for found in (timed, fitted)])
    raw, smooth = torch.tensor(errors).mean(0)
    assert smooth < raw / 2


def test_no_draft_is_priced_below_a_plain_step(monkeypatch):
    seconds = [1.3, 1.1, 1.0, 0.75, 1.0, 0.1, 0.1, 0.3]  # plain; 1 to 4 rows; three searches
    monkeypatch.setattr(calibrate, "time_jobs", lambda *_: seconds)
    proposer = TreeProposer(tiny_target(), None, size=4)
    verify = calibrate.time_sizes(proposer, proposer, Sampler(), CPU)[3:]
    assert verify == sorted(verify) and verify[0] == 1


@pytest.mark.parametrize("threads, expected", [(None, 1), (2, 2)])
def test_a_tiny_target_decodes_on_one_thread_unless_told(threads, expected, monkeypatch, capsys):
    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(2)
    model, seen = sample.load(REFERENCE / "target", "none", device="cpu", threads=threads), set()

    def look(*_):
        with ThreadPoolExecutor(1) as newcomer:
            seen.add((torch.get_num_threads(), newcomer.submit(torch.get_num_threads).result()))

    model.target.register_forward_hook(look)
    for _ in model.rounds([1, 2], max_new_tokens=3):
        assert torch.get_num_threads() == 2
    assert seen == {(expected, 2)} and f"{expected} threads" in capsys.readouterr().err


@pytest.mark.parametrize("verify, row", [([1, 1, 1.4, 3], 0.1), ([1, 2, 2, 2.6], 0.1)])
def test_a_row_is_priced_where_it_is_cheap(verify, row):
    costs = Costs(0, 0, dict(zip((1, 3, 5, 17), verify, strict=True)))
    assert Pacer(costs).row_cost == pytest.approx(row)
