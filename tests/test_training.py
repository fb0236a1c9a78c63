"""Faults that verification would hide: the text stays right, and only the speed falls."""

import itertools
import math
import random
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    CPU,
    TINY,
    forward,
    greedy,
    json_lines,
    same_tensors,
    tiny_drafter,
    tiny_extras,
    tiny_target,
)

from beyond.extras import Extras
from beyond.trees import TreeProposer
from data.batches import Batch, draw_anchors
from data.store import Sample
from drafter import Drafter, Parts, block_mask
from errors import UserError
from formats.checkpoint import drafter_files, load_drafter
from formats.configs import read_target_config
from model import Mask
from speculative import Decoder, Proposer
from support.files import read_json, write_files
from support.flags import TrainFlags
from support.runtime import World
from train import DraftLoss, fit, schedule, slot_weights
from trainer import scale
from trainer.optimizer import make_optimizer, orthogonalise
from trainer.recipe import check, with_defaults
from trainer.runs import Budget, Run

PROMPT = [3, 1, 4, 1, 2]


def training_hidden(target, drafter, features, anchor_tokens, anchors):
    anchors, S = torch.tensor([anchors]), len(features)
    attend = scale.block_attention(drafter.config, anchors, S, features.dtype)
    context = drafter.inject(features[None], torch.arange(S))
    return drafter(target, torch.tensor([anchor_tokens]), anchors, context, attend)[0]


def batch_of(target, text, anchors, length=None):
    features = forward(target, text, (0, 1))[1]
    lengths = torch.tensor([length or len(text)])
    return Batch(torch.tensor([text]), features[None], lengths, torch.tensor([anchors]))


@pytest.mark.parametrize("flare", [False, True])
@pytest.mark.parametrize("kind", [Proposer, TreeProposer])
def test_training_sees_what_decoding_sees(flare, kind):
    class Spy(kind):
        def fill_block(self, text, length, keys):
            seen[int(length)] = super().fill_block(text, length, keys)
            return seen[int(length)]

    target, seen = tiny_target(4), {}
    drafter, prompt = tiny_drafter(target, flare=flare), [3, 1, 0, 1, 2]
    rounds = list(Decoder(target, Spy(target, drafter)).generate(prompt, 40))
    assert any(r.drafted for r in rounds) and any(r.drafted < 3 for r in rounds[1:])
    text = prompt + [t for r in rounds for t in r.tokens]
    features = forward(target, text, (0, 1))[1]
    hidden = training_hidden(target, drafter, features, [text[a] for a in seen], list(seen))
    torch.testing.assert_close(hidden, torch.stack(list(seen.values())))


@pytest.mark.parametrize("flare", [False, True])
def test_a_block_sees_neither_the_future_nor_other_blocks(flare):
    target = tiny_target()
    drafter, features = tiny_drafter(target, flare=flare), torch.randn(12, 2, 16).double()
    before = training_hidden(target, drafter, features, [1, 2, 3], [2, 6, 7])[1]
    features[6:] = torch.randn(6, 2, 16)
    torch.testing.assert_close(
        training_hidden(target, drafter, features, [9, 2, 8], [5, 6, 11])[1], before
    )
    features[5] += 1
    assert not training_hidden(target, drafter, features, [1, 2, 3], [2, 6, 7])[1].allclose(before)


@pytest.mark.parametrize("flare, muon", [(False, False), (True, True)])
def test_an_overfitted_sequence_is_accepted_in_whole_blocks(flare, muon):
    target = tiny_target(dtype=torch.float32)
    drafter, text = tiny_drafter(target, flare=flare), PROMPT + greedy(target, PROMPT, 13)
    loss = DraftLoss(target, drafter.requires_grad_())
    batch = batch_of(target, text, list(range(5, 17)))
    run = Run(
        Path("run"), loss, make_optimizer(loss, 2e-2, muon), Budget(120, math.inf, 0, 0), World()
    )
    fit(run, lambda step: [(batch, True)], CPU)
    rounds = list(Decoder(target, Proposer(target, drafter)).generate(PROMPT, 13))
    assert [len(r.tokens) for r in rounds] == [1, 4, 4, 4]


def test_the_loss_is_equation_4_on_the_response_alone():
    target = tiny_target()
    drafter, text = tiny_drafter(target, block=8, flare=False), list(range(1, 21))
    batch = batch_of(target, text, [5, 12, 15], length=16)
    total, weight, _ = DraftLoss(target, drafter)(batch, torch.tensor(0.3))
    hidden = training_hidden(target, drafter, batch.features[0], [6, 13], [5, 12])
    logp = target.lm_head(hidden).log_softmax(-1)
    slots = [(i, a, k) for i, a in enumerate([5, 12]) for k in range(1, 8) if a + k < 16]
    assert weight == pytest.approx(sum(math.exp(-(k - 1) / 4) for _, _, k in slots))
    assert total == pytest.approx(
        sum(-math.exp(-(k - 1) / 4) * logp[i, k - 1, text[a + k]] for i, a, k in slots)
    )


def test_distilling_adds_the_variance_of_the_errors_in_the_targets_logits():
    target = tiny_target()
    drafter, text = tiny_drafter(target, flare=False), list(range(1, 21))
    logits, features = forward(target, text, (0, 1, 2))
    batch = batch_of(target, text, [5, 13], length=16)._replace(features=features[None])
    plain, distilled = (
        DraftLoss(target, drafter, distil=weight)(batch, torch.tensor(0.3))[0] for weight in (0, 2)
    )
    ours = target.lm_head(training_hidden(target, drafter, features[:, :2], [6, 14], [5, 13]))
    slots = [(i, a, k) for i, a in enumerate([5, 13]) for k in (1, 2, 3) if a + k < 16]
    errors = (
        math.exp(-(k - 1) / 2) * statistics.variance((ours[i, k - 1] - logits[a + k - 1]).tolist())
        for i, a, k in slots
    )
    assert float(distilled - plain) == pytest.approx(2 * sum(errors), rel=1e-5)


def test_only_a_new_drafter_on_a_cpu_gets_the_quick_recipe(smol):
    def recipe(gpu=False, **given):
        flags = TrainFlags(**{"drafter": "dflare"} | given)
        flags = with_defaults(flags, read_target_config(smol), gpu, 1)
        return flags.distil, flags.fall, flags.layers, flags.mlp_width, flags.batch, flags.lr

    # At twice this rate the exam is level, but a tree's τ is lower.
    assert recipe() == recipe(drafter="dflash") == (1, 0.6, 2, 256, 4, 1e-3)
    assert recipe(drafter="eagle3") == recipe(init="x") == (0, 0, 1, 1024, 8, 1e-3)
    assert recipe(paper=True) == (0, 0, 1, 1024, 8, 6e-4)
    assert recipe(gpu=True) == (0, 0, 3, 1536, 16, 1e-3)


@pytest.mark.parametrize("given", [{"paper": True}, {"drafter": "eagle3"}])
def test_what_has_its_own_loss_refuses_to_distil(given):
    check(TrainFlags(**given, distil=0.0))  # as an earlier release's run is resumed
    with pytest.raises(UserError, match="Drop --distil"):
        check(TrainFlags(**given, distil=1.0))


def test_a_run_distils_from_data_that_lacks_the_last_layer(cli):
    cli("train", *TINY, "--steps", 3, "--distil", 1, "--out", "whole")
    assert [path.unlink() for path in Path("out/data").glob("*/*.layer5")]
    cli("train", *TINY, "--steps", 3, "--distil", 1, "--out", "older")
    cli("train", *TINY, "--steps", 3, "--out", "plain")
    whole, older, plain = (
        json_lines(Path(x, "log.jsonl").read_text(encoding="utf-8"))[0]["loss"]
        for x in ("whole", "older", "plain")
    )
    assert older == pytest.approx(whole, rel=1e-3) and whole > 1.1 * plain


def test_gamma_and_the_schedule():
    def gamma(block, flare, progress):
        return -1 / math.log(slot_weights(block, flare, torch.tensor(progress))[1])

    assert [gamma(block, False, 0.9) for block in (16, 10, 8)] == pytest.approx([7, 5, 4])
    assert [gamma(16, True, p) for p in (0.0, 0.5, 1.0)] == pytest.approx([4.48, 7, 9.52], 1e-4)
    assert [schedule(p) for p in (0.02, 0.04, 0.52, 1)] == pytest.approx([0.5, 1, 0.5, 0])
    held = [schedule(p, fall=0.6) for p in (0.02, 0.04, 0.4, 0.7, 0.85, 1)]
    assert held == pytest.approx([0.5, 1, 1, 0.5, 0.25, 0])


@pytest.mark.parametrize("kind", ["dflare", "eagle3"])
def test_a_run_follows_the_schedule_that_it_was_given(cli, monkeypatch, kind):
    asked = []
    monkeypatch.setattr("train.schedule", lambda progress, fall: asked.append(fall) or 1.0)
    cli("train", *TINY, "--drafter", kind, "--steps", 2, "--fall", 0.25)
    assert set(asked) == {0.25}


def test_fusion_starts_as_in_dflare():
    drafter = tiny_drafter(tiny_target())
    assert drafter.layer_fusion_weights.tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize("response", [1, 2, 3, 30])
def test_anchors_lie_in_the_response_and_short_ones_give_a_finite_loss(response):
    target, text = tiny_target(), list(range(40))[: 2 + response]
    anchors = draw_anchors(Sample(Path(), 0, len(text), 2), 8, random.Random(0))
    real = [a for a in anchors if a < len(text) - 1]
    assert min(anchors) >= 2 and len(set(real)) == len(real) == min(8, response - 1)
    drafter = tiny_drafter(target)
    total, weight, _ = DraftLoss(target, drafter, tiny_extras(drafter))(
        batch_of(target, text, anchors), torch.tensor(0.0)
    )
    assert total.isfinite() and (weight > 0) == (total > 0) == (response > 1)


def test_the_chunked_loss_and_its_gradient_equal_the_dense_ones(monkeypatch):
    monkeypatch.setattr(scale, "CHUNK_LOGITS", 4 * 50)
    hidden, head, bias = (
        torch.randn(2, 7, 8, requires_grad=True),
        torch.randn(50, 8),
        torch.randn(50),
    )
    labels, weights, kept = torch.randint(50, (2, 7)), torch.rand(2, 7), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        chunked = scale.loss_and_hits(hidden, head, bias, labels)[0]
    dense = F.cross_entropy((hidden @ head.T + bias).mT, labels, reduction="none")
    torch.testing.assert_close(chunked, dense)
    torch.testing.assert_close(*(torch.autograd.grad(x, hidden, weights) for x in (chunked, dense)))
    assert not any(shape[-1:] == (50,) for shape in kept)  # no logits wait for the backward pass


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_sparse_attention_equals_the_dense_mask():
    config, S, A = tiny_drafter(tiny_target(), block=6).config, 150, 90
    anchors = torch.randint(1, S, (2, A)).sort().values
    q, k, v = torch.randn(2, 4, A * 6, 16), *torch.randn(2, 2, 2, S + A * 6, 16)
    dense = Mask(config, block_mask(anchors, S, 6), q.dtype)(q, k, v)
    torch.testing.assert_close(scale.sparse_attention(anchors, S, 6, q.dtype)(q, k, v), dense)


@pytest.mark.parametrize("shape", [(24, 80), (80, 24), (64, 200)])
def test_muon_keeps_directions_and_evens_out_their_sizes(shape):
    u, _, vt = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    sizes = u.T @ orthogonalise(u * torch.logspace(0, -1.5, min(shape)) @ vt) @ vt.T
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=1e-4, rtol=0)
    assert sizes.diag().min() > 0.6 and sizes.diag().max() < 1.25


def test_metrics_are_logged_by_name_as_weighted_means():
    class Loss(torch.nn.Linear):
        def forward(self, part, progress):
            weight, value = torch.tensor(part)
            return 2 * self.weight.sum() * weight, weight, {"mine": value}

    loss = Loss(1, 1, bias=False)
    run = Run(Path("run"), loss, make_optimizer(loss, 0.1), Budget(1, math.inf, 0, 0), World())
    fit(run, lambda step: [((1.0, 10.0), False), ((3.0, 2.0), True)], CPU)
    for line in json_lines(Path("run/log.jsonl").read_text(encoding="utf-8")):
        assert (line["mine"], line["gradient_norm"]) == pytest.approx((4, 2))


def test_accuracy_is_that_of_each_slot_in_the_response():
    target = tiny_target(3)
    drafter, text = tiny_drafter(target), torch.randint(3, (30,)).tolist()
    batch = batch_of(target, text, anchors := list(range(4, 26)), length=26)
    *_, metrics = DraftLoss(target, drafter)(batch, torch.tensor(0.0))
    hidden = training_hidden(target, drafter, batch.features[0], text[4:26], anchors)
    guesses = target.lm_head(hidden).argmax(-1)
    for k in (1, 2, 3):
        right = [guesses[a - 4, k - 1] == text[a + k] for a in anchors if a + k < 26]
        assert metrics[f"accuracy_{k}"] == pytest.approx(sum(right) / len(right)) and any(right)


def test_the_targets_logits_for_a_batch():
    target, texts = tiny_target(), torch.randint(32, (2, 9))
    expected = torch.stack([forward(target, text.tolist())[0] for text in texts])
    torch.testing.assert_close(target.logits(texts), expected)
    found = target.logits(texts, torch.tensor([[8, 0], [3, 3]]))
    torch.testing.assert_close(found, torch.stack([expected[0, [8, 0]], expected[1, [3, 3]]]))


@pytest.mark.parametrize("flare", [False, True])
@pytest.mark.parametrize("parts", list(itertools.product(["fc", "mix"], *[[False, True]] * 2)))
def test_a_variant_reloads_as_itself_under_its_own_name(flare, parts):
    target = tiny_target(dtype=torch.float32)
    standard = tiny_drafter(target, flare=flare).config
    drafter = Drafter(replace(standard, **dict(zip(Parts._fields, parts, strict=True))))
    extras = Extras(drafter.config)
    write_files(Path("d"), drafter_files(drafter, extras, Path(), "t", False, torch.float32))
    loaded = load_drafter(Path("d"), target.config, CPU)
    assert (loaded.config.flare, loaded.config.parts) == (flare, parts)
    assert same_tensors(loaded.state_dict(), drafter.state_dict())
    (name,) = read_json(Path("d/config.json"))["architectures"]
    assert (name in ("DFlashDraftModel", "QwenDFlareDraftModel")) == (parts == standard.parts)


def test_a_drafter_with_a_tensor_of_its_own_is_not_exported_as_the_papers():
    drafter = tiny_drafter(tiny_target())
    drafter.gate = torch.nn.Parameter(torch.ones(3))
    write_files(
        Path("d"),
        drafter_files(drafter, Extras(drafter.config), Path(), "t", False, torch.bfloat16),
    )
    assert read_json(Path("d/config.json"))["architectures"] == ["NanoDFlashVariantModel"]
