"""The authors' code, as recorded in tests/reference, and as the `dflash` package."""

from pathlib import Path

import pytest
import torch
from helpers import (
    CPU,
    REFERENCE,
    TINY,
    edit_json,
    forward,
    json_lines,
    recorded,
    reference,
    weights,
)

from beyond.trees import TreeProposer
from formats.checkpoint import load_drafter, load_target
from lab.peers import Peers
from sampler import Sampler
from speculative import Decoder, Proposer, speculate
from support.measure import measure

KINDS = ["dflash", "dflare"]


def first_draft_logits(target, drafter, prompt):
    decoder = Decoder(target, Proposer(target, drafter))
    decoder.prefill(prompt)
    return target.lm_head(
        decoder.proposer.fill_block(decoder.text, decoder.length, torch.arange(80))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_features(kind):
    (target, drafter), expected = reference(kind), weights(REFERENCE, "expected.safetensors")
    prompt = recorded()[0]["prompt_ids"]
    logits, features = forward(target, prompt, drafter.config.taps)
    drafter = CPU.backend.network(drafter)
    for name, found in (
        ("target_logits", logits),
        (f"{kind}_features", features),
        (f"{kind}_logits", first_draft_logits(target, drafter, prompt)),
    ):
        torch.testing.assert_close(found, expected[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_and_rounds(kind, cli):
    for case in recorded():
        out = cli(
            "sample", "--target", REFERENCE / "target", "--drafter", REFERENCE / kind, "--paper",
            "--prompt", case["prompt"], "--max-new-tokens", case["max_new_tokens"], "--json",
        ).out  # fmt: skip
        (found,), rounds = json_lines(out), case["accepted"][kind]
        assert found["prompt_ids"] == case["prompt_ids"]
        assert found["token_ids"] == case["token_ids"]
        assert found["accepted"][: len(rounds)] == rounds
        assert sum(found["accepted"]) == len(found["token_ids"]) - 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_tree_gains_on_a_published_drafter(kind):
    (target, drafter), case = reference(kind), recorded()[0]
    chain, tree = (
        measure(Decoder(target, proposer).generate(case["prompt_ids"], 64))
        for proposer in (Proposer(target, drafter), TreeProposer(target, drafter, use_lookup=False))
    )
    assert tree.token_ids == case["token_ids"] and len(tree.accepted) < len(chain.accepted)


@pytest.mark.parametrize(
    "rope", [{"rope_theta": 50.0}, {"rope_theta": None, "rope_parameters": {"rope_theta": 50.0}}]
)
def test_a_drafter_has_its_own_rope(folder, rope):
    package = pytest.importorskip("dflash.model")
    edit_json(folder / "dflash/config.json", **rope)
    target, case = load_target(folder / "target", CPU), recorded()[0]
    drafter = load_drafter(folder / "dflash", target.config, CPU)
    expected = weights(REFERENCE, "expected.safetensors")
    theirs = package.DFlashDraftModel.from_pretrained(folder / "dflash", dtype=torch.float32)
    hidden = theirs(
        position_ids=torch.arange(len(case["prompt_ids"]) + 8)[None],
        noise_embedding=target.embed_tokens(torch.tensor([case["token_ids"][:1] + [505] * 7])),
        target_hidden=expected["dflash_features"].flatten(1)[None],
    )
    found = first_draft_logits(target, drafter, case["prompt_ids"])
    torch.testing.assert_close(found, target.lm_head(hidden[0, 1:]), atol=1e-4, rtol=0)
    assert not torch.allclose(found, expected["dflash_logits"], atol=1e-2)


def test_the_dflash_package_runs_what_we_train_in_the_same_rounds(cli):
    pytest.importorskip("dflash.model")
    cli(
        "train",
        *TINY,
        "--drafter",
        "dflash",
        "--init",
        REFERENCE / "dflash",
        "--steps",
        2,
        "--lr",
        1e-4,
    )
    rows = json_lines(cli("bench", "--json", "--max-new-tokens", 32).out)
    rows = {row["method"]: row for row in rows}
    assert list(rows) == [
        "plain",
        "ours",
        "paper",
        "lookup",
        "transformers",
        "transformers-lookup",
        "dflash",
    ]
    assert all(row["identical"] == 3 for row in rows.values())
    assert rows["paper"]["tau"] > 1.2
    assert rows["dflash"]["tau"] == pytest.approx(rows["paper"]["tau"], rel=0.1)

    # The package shortens its last blocks. Before those, every round is the same.
    case = recorded()[0]
    ours = cli("sample", "--paper", "--json", "--prompt", case["prompt"], "--max-new-tokens", 16)
    peer = Peers(REFERENCE / "target", CPU, Sampler(), []).dflash(Path("out/dflash"))
    rounds = json_lines(ours.out)[0]["accepted"][:-1]
    assert rounds == peer(case["prompt_ids"], 32, 0).accepted[: len(rounds)] != []


@pytest.mark.parametrize("kind", KINDS)
def test_the_papers_function_has_the_authors_rounds(kind):
    for case in recorded():
        found = list(speculate(*reference(kind), case["prompt_ids"], case["max_new_tokens"]))
        assert sum(found, []) == case["token_ids"]
        assert list(map(len, found[1:]))[: len(case["accepted"][kind])] == case["accepted"][kind]
