"""A round on the CPU is `Decoder`'s, and the screened head chooses the whole head's token.

POSITIONS=100000 pytest tests/test_round.py -k real_positions   # the long form, in minutes
"""

import copy
import math
import os
import pydoc_data.topics
import random
from ctypes import c_int
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU, needs_gcc
from test_cpu import random_shape, targets

import sample
from baselines.small_model import SmallModel
from beyond.engine import PROPOSERS, Engine
from beyond.pace import Costs
from beyond.trees import TreeProposer
from cpu import backend, kernel, packing
from cpu.round import DecoderInC
from drafter import Drafter
from formats.configs import read_drafter_config
from formats.hub import BUNDLED
from model import Target, TargetConfig, causal
from sampler import Sampler
from speculative import BaseProposer, Decoder, Draft
from support.measure import measure, tau

pytestmark = [needs_gcc, pytest.mark.usefixtures("pack_everything")]
SAMPLERS = (Sampler(), Sampler(0.8), Sampler(1.2, 5), Sampler(1, 0, 0.8), Sampler(1, 0, 1, 0.1))
SAMPLERS += (Sampler(repetition_penalty=1.3), Sampler(0.8, repetition_penalty=1.3))
SAMPLERS += (Sampler(0.7, 6, 0.8, 0, 1.05), Sampler(1.5, 4, 0.9, 0.2, 0.8))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class RandomTrees(BaseProposer):
    """About half of its nodes are tokens of the true text. It keeps the features it is shown."""

    size, taps = 12, (1, -1)

    def __init__(self, truth, seed, spoil=None):
        self.truth, self.rng, self.spoil, self.seen = truth, random.Random(seed), spoil, {}

    def observe(self, features, positions):
        self.seen |= dict(zip(positions.tolist(), features[0].clone(), strict=True))

    def worth_drafting(self, last):
        return self.rng.random() < 0.8

    def propose(self, text, length, keys):
        tokens, parents, places = [int(text[length])], [0], [int(length)]
        for node in range(1, self.rng.randint(1, self.size)):
            parents.append(self.rng.randrange(node))
            places.append(places[parents[-1]] + 1)
            tokens.append(self.rng.choice([self.truth[places[-1]], self.rng.randrange(9)]))
        if self.spoil:
            self.spoil(tokens, parents)
        return Draft(torch.tensor(tokens), torch.tensor(parents), torch.tensor(len(tokens) != 3))


def both(target, proposer=None, sampler=SAMPLERS[0]):
    kinds = Decoder, CPU.backend.decoder
    return [kind(target, copy.deepcopy(proposer), sampler, 99) for kind in kinds]


def rounds(decoder, count=40):
    return list(decoder.generate([1, 2, 3, 4], count, seed=3))


def true_text(target, sampler=SAMPLERS[0]):
    answer = rounds(Decoder(target, None, sampler), 60)
    return [1, 2, 3, 4, *(gained.tokens[0] for gained in answer)]


@pytest.mark.parametrize("seed", range(len(SAMPLERS)))
def test_rounds_on_random_shapes_are_decoders(seed, lanes, capsys):
    rng, sampler = random.Random(seed), SAMPLERS[seed]
    torch.set_num_threads(rng.choice([1, 3]))
    target = targets(rng)[1]
    theirs, ours = both(target, RandomTrees(true_text(target, sampler), seed), sampler)
    found = rounds(ours)
    assert found == rounds(theirs) and max(gained.drafted for gained in found) > 1
    assert type(ours) is DecoderInC and not capsys.readouterr().err
    known = range(ours.known)
    torch.testing.assert_close(*(d.cache.store[..., known, :] for d in (ours, theirs)))
    torch.testing.assert_close(*([d.proposer.seen[i] for i in known] for d in (ours, theirs)))


def test_a_draft_that_is_no_tree_is_refused():
    def stray(tokens, parents):
        parents[-1] = len(parents) - 1

    target = targets(random.Random(0))[1]
    with pytest.raises(ValueError, match="a parent before each node"):
        rounds(both(target, RandomTrees(true_text(target), 0, stray))[1])
    for token in (-1, target.config.vocab_size):
        proposer = RandomTrees([0] * 99, 0, lambda tokens, _, t=token: tokens.__setitem__(-1, t))
        for decoder in both(target, proposer):
            with pytest.raises(IndexError):
                rounds(decoder)


def with_head(weight, sampler=SAMPLERS[0]):
    V, H = weight.shape
    shape = random_shape(random.Random(0)) | {"vocab_size": V, "width": H}
    target = Target(TargetConfig(**shape, tied=False)).requires_grad_(False)
    target.lm_head.weight.copy_(weight)
    return screened_and_whole(CPU.backend.network(target), sampler)


def screened_and_whole(target, sampler):
    theirs, ours = both(target, BaseProposer(), sampler)
    assert type(ours) is DecoderInC
    return ours, theirs


def disagreements(decoders, hidden, start=0):
    """Among these rows, 16 at a time, with other noise for each lot."""
    count = 0
    for at, rows in enumerate(hidden.split(16), start):
        for decoder in decoders:
            decoder.sampler.start(0, 0, at)
            decoder.sampler.draw_until(at + 1)
            text = torch.arange(0, 300, 7) % decoder.target.config.vocab_size
            decoder.sampler.follow(text, (torch.arange(len(rows))[:, None] + text) % 3 > 0)
        ours, theirs = (decoder.choose(rows, torch.arange(len(rows))) for decoder in decoders)
        count += int((ours != theirs).sum())
    return count


@pytest.mark.parametrize("bits", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("sampler", [Sampler(1e-6), Sampler(1e-6, 3, 0.5), *SAMPLERS])
def test_ties_and_near_ties_on_random_shapes(bits, sampler, lanes):
    rng = random.Random(f"{bits} {sampler} {lanes}")
    V, H = rng.randint(40, 200), rng.randint(4, 90)
    weight = torch.randn(7, H).to(bits)[torch.randint(7, (V,))]  # every token has equals,
    nudged = torch.randint(V, (V // 2,)), torch.randint(H, (V // 2,))
    whole = torch.int32 if bits == torch.float32 else torch.int16
    weight.view(whole)[nudged] += 1  # and rivals that differ in one last bit
    weight[-1] = 0
    sizes = torch.tensor([1] * 90 + [0, 1e-42, 1e-25, 1e-15, 1e18, 1e25, 1e38, math.inf, math.nan])
    hidden = torch.randn(len(sizes), H) * sizes[:, None]
    assert disagreements(with_head(weight, sampler), hidden) == 0


@pytest.mark.parametrize("seed", range(12))
def test_the_c_itself_obeys_every_setting_on_random_shapes(seed, lanes):
    rng = random.Random(seed)
    k, p, least = rng.choice([1, 3, 20, 40]), rng.choice([1, 0.3, 0.8]), rng.choice([0, 0.2])
    sampler = Sampler(rng.choice([0.7, 2]), k, p, least, rng.choice([1, 1.05, 2, 0.5]))
    H = rng.randint(30, 300)
    ours, theirs = with_head(torch.randn(rng.randint(300, 600), H) * 3 / H**0.5, sampler)
    whole = []  # the Python is asked only where rounding could decide
    theirs.target = copy.copy(theirs.target.twin)
    ours.target = SimpleNamespace(**vars(ours.target))
    ours.target.rounding_pays = True
    ours.target.lm_head = lambda x: whole.append(x) or theirs.target.lm_head(x)
    assert disagreements((ours, theirs), torch.randn(160, H)) == 0 and len(whole) <= 2


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38, 1e-40])
def test_a_head_with_a_wild_weight(value):
    weight = torch.randn(70, 20)
    weight[41, 3] = value
    assert disagreements(with_head(weight), torch.randn(32, 20)) == 0


@pytest.mark.parametrize("side", ["weights", "hidden"])
def test_the_bound_is_tight_so_a_smaller_one_fails(side):
    """Rounding lowers each of a token's terms by almost half a unit, and so it seems to lose."""
    weight, hidden = torch.zeros(64, 128), torch.zeros(1, 128)
    if side == "weights":  # in units of 1, which the first sets; the hidden state loses nothing
        weight[0, 0], weight[0, 1:50], hidden[0, 1:50] = 63, 0.49, 25
    else:
        hidden[0, 0], hidden[0, 1:50], weight[0, 1:50] = 127, 0.49, 25
    weight[40] = hidden[0] * 0.98 * (weight[0] @ hidden[0]) / hidden.square().sum()  # the runner-up
    decoders = with_head(weight)
    assert decoders[0].target.lm_head.rounded(hidden)[0, 0] == 0
    assert decoders[0].choose(hidden, torch.tensor([0])).tolist() == [0]
    decoders[0].target.lm_head.rounded.slack.mul_(0.9 if side == "weights" else 0.45)
    assert disagreements(decoders, hidden) == 1


def rounded_like_x(x):
    """As kernel.c has it: each 128 numbers have a unit, for a length of 175 or a top of 127."""
    parts = []
    for part in x.double().split(128, 1):
        unit = torch.maximum(part.norm(dim=1) / 175, part.abs().amax(1) / 127)[:, None]
        parts.append((part / unit).round() * unit)
    return torch.cat(parts, 1).float()


@pytest.mark.parametrize("bits", [torch.bfloat16, torch.float16, torch.float32])
def test_a_rounded_layer_is_within_its_slack_on_random_shapes(bits, lanes):
    rng = random.Random(lanes)
    for rows in (*range(1, 15), 131):
        K, N = rng.randint(1, 300), rng.randint(1, 100)
        linear = torch.nn.Linear(K, N, bias=False).to(bits).float()
        rough = (exact := packing.pack(linear)).rounded
        errors, sizes = linear.weight - rough.unpack(), linear.weight.norm(dim=1)
        assert (errors.norm(dim=1) <= 0.033 * sizes).all()
        x = torch.randn(rows, K)
        x[-1], x[0] = -linear.weight[0], errors[0] + 1e-9  # output 0's largest sum, and worst error
        moved = x - (rounded := rounded_like_x(x))
        assert (rough(x) - rounded @ rough.unpack().T).norm() <= 1e-3 * exact(x).norm()
        bound = rough.slack[:N] * (x.norm(dim=1) + 40 * moved.norm(dim=1))[:, None]
        assert ((rough(x) - exact(x)).abs() <= bound).all()
        assert (rough.slack[:N] <= 0.034 * sizes).all()


def test_on_real_positions(smol, monkeypatch):
    monkeypatch.setattr(packing, "SMALLEST", 2**16)
    torch.set_num_threads(2)
    model, count = sample.load(smol, "none", device="cpu"), int(os.getenv("POSITIONS", "256"))
    ids = model.tokenizer.encode("\n".join(pydoc_data.topics.topics.values()))[:count]
    assert len(ids) == count
    samplers = Sampler(), Sampler(0.8), Sampler(0.7, 20, 0.8, 0, 1.05)
    pairs = [screened_and_whole(model.network(), sampler) for sampler in samplers]
    for at, text in reversed([*enumerate(torch.tensor(ids).split(256))]):
        hidden = model.network()(text[None], *causal(0, len(text), "cpu"))[0][0]
        assert [disagreements(pair, hidden, 16 * at) for pair in pairs] == [0, 0, 0]
    model.network().lm_head.rounded.units[::2] *= 0.5  # errors far beyond the slack
    assert all(disagreements(pair, hidden) for pair in pairs)


def test_only_paced_decoding_drafts_with_rounded_weights(smol, monkeypatch, capsys):
    def rounded(*modules):
        return {type(m) for module in modules for m in module.modules()} >= {kernel.Rounded}

    monkeypatch.setattr(packing, "SMALLEST", 2**16)
    monkeypatch.setattr(Engine, "costs", lambda *_: Costs(0.1, 0.01, {1: 1.0, 4: 1.1}))
    model = sample.load(smol, "bundled", device="cpu")
    engine, paced = model._keeper.engine, model.decoder.proposer
    assert rounded(paced.drafter) and rounded(paced.head) and rounded(paced.frequent)
    sized, paper = engine.default(size=4).proposer, engine.paper().proposer
    assert not rounded(sized.drafter, sized.head, sized.frequent, paper.drafter)
    assert not rounded(model.network(), model.drafter)

    small = replace(engine, drafter=SmallModel(model.network(), model.network().config.vocab_size))
    small.extras = None
    decoders = engine.plain(), model.decoder, small.default(), small.paper()
    assert [rounded(decoder.proposer.drafter.model) for decoder in decoders[2:]] == [True, False]
    prompt = model.encode("Count from one to twenty.")
    results = [measure(decoder.generate(prompt, 24)) for decoder in decoders]
    assert all(result.token_ids == results[0].token_ids for result in results)
    assert tau(results[1:2]) > 1.3 and tau(results[2:3]) > 2.5  # so rounding has not ruined them
    assert "in Python" not in capsys.readouterr().err


def test_a_subclass_of_the_engine_may_make_its_own_trees(monkeypatch):
    class Own(Engine):
        def tree(self, size, rounded, **options):
            return Mine(self.target, size=size, **options)

    class Mine(TreeProposer):
        pass

    monkeypatch.setattr(Engine, "costs", lambda *_: Costs(0.1, 0.01, {1: 1.0, 4: 1.1}))
    engine = Own(CPU, targets(random.Random(0))[1], None, None, Sampler(), 32)
    assert type(engine.paced(drafter=None).proposer) is Mine


def test_the_pacer_times_each_kind_of_sampling_once(monkeypatch):
    timed, times = [], [0.1, 0.01, 0.01, 1.0, 1.1]
    monkeypatch.setattr("beyond.engine.time_sizes", lambda *given: timed.append(given[2]) or times)
    engine = Engine(CPU, targets(random.Random(0))[1], None, None, Sampler(), 32)
    listed = Sampler(0.7, 40, 0.8, 0, 1.05), Sampler(1.0, 41, 0.9, 0, 1.2)
    for sampler in (*listed, Sampler(1.0), Sampler(0.5), Sampler(1.0, 0, 0.5)):
        engine.sampler = sampler
        assert type(PROPOSERS["lookup"](engine)) is DecoderInC
    assert timed == [Sampler(0.7), Sampler(0.7, 0, 0.9)]


@pytest.mark.parametrize("times, way, rounds_", [([1, 2, 1, 3], 0, True), ([3, 2, 3, 1], 1, False)])
def test_timings_choose_how_to_fetch_and_whether_8_bits_pay(times, way, rounds_, monkeypatch):
    def time_jobs(jobs, _):
        timed.append([(job(), fetching.value)[1] for job in jobs])
        return times[: len(jobs)]

    timed, (plain, target) = [], targets(random.Random(0))
    fetching = c_int.in_dll(kernel.build(kernel.native_lanes()), "fetching")
    monkeypatch.setattr(backend, "UNCACHED", 0)
    monkeypatch.setattr(backend, "time_jobs", time_jobs)
    monkeypatch.setattr(packing, "_SMALLEST_ROUNDED", 0)
    small = SmallModel(plain, plain.config.vocab_size)
    for again in (False, False, True):
        decoder = Engine(CPU, target, small, None, Sampler(), 99, again).default()
    assert timed == [[0, 1], [way] * 4] * 2 and decoder.screens() == rounds_
    assert fetching.value == way
    assert (kernel.Rounded in map(type, decoder.proposer.drafter.model.modules())) == rounds_
    assert [t for gained in rounds(decoder) for t in gained.tokens] == true_text(plain)[4:44]


@pytest.mark.parametrize("in_c", [True, False])
def test_lookup_goes_on_while_a_useless_drafter_rests(in_c, smol, monkeypatch):
    """By the pacer's own prices, so that no clock decides."""

    def price(drafter):
        model = sample.load(smol, drafter, device="cpu", tune=in_c)
        proposer, total, tokens, passes = model.decoder.proposer, 0.0, [], 0
        for gained in model.rounds(model.encode(prompt), max_new_tokens=96 if in_c else 48):
            ran = bool(proposer.slots and gained.draft and not proposer.resting)
            total += costs.verify[len(gained.draft) or 1] + ran * costs.draft
            tokens, passes = tokens + gained.tokens, passes + ran
        return total, tokens, passes

    monkeypatch.setattr(packing, "SMALLEST", 2**16)
    costs = Costs(0.15, 0.0, {n: 1 + (n - 1) / 10 for n in range(1, 17)})
    monkeypatch.setattr(Engine, "costs", lambda *_: costs)
    prompt = "Repeat this line twenty times: the old red fox sleeps under a tall green tree."
    useless = Drafter(read_drafter_config(BUNDLED))
    (alone, text, _), (beside, same, passes) = price("lookup"), price(useless)
    assert same == text and alone < 0.7 * len(text)
    assert beside < alone + passes * (costs.draft + 0.5) and 0 < passes <= 12


@pytest.mark.parametrize("bits", [torch.float16, torch.float32])
def test_a_fine_tune_keeps_the_c_and_its_weights(bits, capsys):
    plain = Target(TargetConfig(**random_shape(random.Random(2)), tied=False))
    plain.requires_grad_(False).to(bits).float()
    tuned = CPU.backend.network(plain)
    torch.testing.assert_close(
        CPU.backend.unpack(tuned).state_dict(), plain.state_dict(), atol=0, rtol=0
    )
    assert rounds(ours := both(tuned)[1]) == rounds(Decoder(plain))
    assert type(ours) is DecoderInC and not capsys.readouterr().err
