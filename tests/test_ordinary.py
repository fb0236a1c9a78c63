"""A loaded target or drafter is an ordinary torch module: what a user does to it is what runs."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import REFERENCE, greedy, needs_gcc, recorded, same_tensors, weights

import speculative
from drafter import Drafter
from errors import UserError
from sample import load
from train import train_drafter

PROMPT = recorded()[0]["prompt_ids"]
pytestmark = pytest.mark.usefixtures("pack_everything")


def tiny(drafter=REFERENCE / "dflare", **options):
    return load(REFERENCE / "target", drafter, device="cpu", max_new_tokens=16, **options)


def in_c(model):
    return [type(x).__name__.endswith("InC") for x in (model.decoder, model.decoder.proposer)]


def test_smollm2_has_all_its_parameters_and_follows_a_write_through_data(smol):
    model, question = (
        load(smol, "bundled", device="cpu", tree_size=4),
        "What is the capital of France?",
    )
    assert "Paris" in model.generate(question, max_new_tokens=7)
    assert sum(p.numel() for p in model.target.parameters()) == 134_515_008
    (france,), (japan,) = map(model.tokenizer.encode, (" France", " Japan"))
    table = model.target.embed_tokens.weight.data
    table[france] = table[japan]
    answer = model.answer(question, max_new_tokens=7)
    assert answer.token_ids == greedy(model.target, model.encode(question), 7)
    assert "Tokyo" in answer.text


KEY = "layers.1.mlp.down_proj.weight"
CHANGES = {
    "load_state_dict": lambda t: t.load_state_dict(t.state_dict() | {KEY: -t.state_dict()[KEY]}),
    "assigned": lambda t: t.load_state_dict(
        t.state_dict() | {KEY: -t.state_dict()[KEY]}, assign=True
    ),
    "state_dict": lambda t: t.state_dict()[KEY].zero_(),
    "data": lambda t: t.get_parameter(KEY).data.neg_(),
    "numpy": lambda t: t.get_parameter(KEY).detach().numpy().fill(0),
    "head": lambda t: t.lm_head.weight.data.neg_(),
    "new gains": lambda t: setattr(t.norm.weight, "data", -t.norm.weight),
    "eps": lambda t: setattr(t.layers[1].input_layernorm, "eps", 30.0),
    "layers swapped": lambda t: setattr(t.layers[0], "mlp", t.layers[3].mlp),
    "a step of SGD": lambda t: (
        t.requires_grad_().logits(torch.tensor([PROMPT])).square().mean().backward(),
        torch.optim.SGD(t.parameters(), 0.1).step(),
    ),
}


@needs_gcc
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_target_answers_and_stays_in_c(change):
    before = (model := tiny(tree_size=4)).answer(PROMPT).token_ids
    CHANGES[change](model.target)
    assert model.answer(PROMPT).token_ids == greedy(model.target, PROMPT, 16) != before
    assert in_c(model) == [True, True]


def test_a_refused_state_dict_is_torchs_own_refusal():
    before = (model := tiny(tree_size=4)).answer(PROMPT).token_ids
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.target.load_state_dict(model.target.state_dict() | {KEY: torch.ones(1)})
    assert model.answer(PROMPT).token_ids == before


def test_a_target_of_another_dtype_runs_in_python():
    before = (model := tiny(tree_size=4)).answer(PROMPT).token_ids
    model.target.double()
    assert (
        model.answer(PROMPT).token_ids == before
        and model.decoder.cache.store.dtype == torch.float64
    )


@pytest.mark.parametrize("options", [{}, {"paper": True}, {"reference": True}])
def test_a_zeroed_drafter_drafts(options):
    def drafts():
        return [gained.draft for gained in model.rounds(PROMPT)]

    model = tiny(**options)
    before = drafts()
    for p in model.drafter.parameters():
        p.data.mul_(p.dim() == 1)
    assert drafts() != before and model.answer(PROMPT).token_ids == greedy(model.target, PROMPT, 16)


def test_a_drafter_in_memory_decodes_learns_on_and_is_saved():
    model = tiny(paper=True)
    text, student = model.answer(PROMPT).token_ids, Drafter(replace(model.drafter.config, layers=1))
    mine = tiny(student, paper=True)
    before = mine.answer(PROMPT)
    list(train_drafter(model.network(), student, [(PROMPT, text)], 200, lr=3e-3))
    after = mine.answer(PROMPT)
    assert mine.drafter is student and before.token_ids == after.token_ids == text
    assert after.tau > before.tau + 1
    mine.save_drafter("mine")
    assert same_tensors(load(drafter="mine").drafter.state_dict(), student.state_dict())
    assert (
        load(drafter="mine", paper=True).answer(PROMPT, max_new_tokens=16).accepted
        == after.accepted
    )

    kept = weights("mine")
    with pytest.raises(UserError, match="not empty"):
        model.save_drafter(Path("mine"))
    assert same_tensors(kept, weights("mine"))
    for wrong, cause in (
        (torch.nn.Linear(1, 1), "no drafter"),
        (Drafter(replace(student.config, width=32)), "width 32"),
    ):
        with pytest.raises(UserError, match=cause):
            tiny(wrong)


def test_a_copy_of_a_loaded_target_is_its_own():
    before = (model := tiny(tree_size=4)).answer(PROMPT).token_ids
    twin = copy.deepcopy(model.target)
    assert greedy(twin, PROMPT, 16) == before
    twin.get_parameter(KEY).data.zero_()
    assert model.answer(PROMPT).token_ids == before


@needs_gcc
def test_compiling_something_of_ours_is_no_patch():
    torch.compile(speculative.ancestry, backend="eager")(torch.tensor([0, 0, 1]))
    (model := tiny(tree_size=4)).answer(PROMPT)
    assert in_c(model) == [True, True]
