"""The target's own data: written right, kept, and never used for anything else."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    CPU,
    REFERENCE,
    TINY,
    at_step,
    forward,
    greedy,
    json_lines,
    same_tensors,
    weights,
)
from safetensors.torch import save_file

from data import prepare as preparing
from data.batches import Batches
from data.prepare import Source, prepare
from data.store import read_shards
from formats.chat import Chat, Prompt
from formats.checkpoint import load_target
from support.files import read_json


def source(prompts=None, folder=REFERENCE / "target", **chat):
    return Source(load_target(folder, CPU), Chat(folder, **chat), prompts, 16, 64)


def samples(source, count, folder="data"):
    shards = prepare(source, Path(folder), (0, 3), 1e9, samples=count)
    return [sample for shard in shards for sample in shard.samples]


@pytest.mark.parametrize("kind", ["self-written", "given", "base model"])
def test_responses_and_features_are_the_targets_own(kind):
    prompts = [Prompt.of("Tom has " + "many " * i + "apples.") for i in range(6)]
    writer = source(prompts if kind == "given" else None, raw=kind == "base model")
    found, asked = samples(writer, 6), []
    for sample in found:
        text = sample.tokens().tolist()
        prompt, response = text[: sample.prompt_length], text[sample.prompt_length :]
        asked.append(prompt)
        assert 0 < len(response) <= 16 and response == greedy(writer.target, prompt, len(response))
        expected = forward(writer.target, text[:-1], (0, 3))[1]
        torch.testing.assert_close(
            sample.features(writer.target, (0, 3))[:-1].float(), expected, atol=1e-3, rtol=1e-2
        )
    assert len(set(map(tuple, asked))) == 6 and len([*Path("data").glob("*.layer*")]) == 2
    if kind == "given":  # the ids that sample.py makes
        assert sorted(asked) == sorted(map(writer.chat.encode, prompts))
    if kind == "self-written":
        assert all(writer.chat.tokenizer.decode(p).endswith(writer.chat.frame()[1]) for p in asked)


def test_an_interrupted_preparation_goes_on_where_it_stopped(monkeypatch):
    whole = [sample.tokens().tolist() for sample in samples(source(), 9, "whole")]
    monkeypatch.setattr(preparing, "CPU_BATCH", 3)
    write, calls = preparing.write_rows, itertools.count(1)

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return write(*arguments)

    monkeypatch.setattr(preparing, "write_rows", interrupted)
    with pytest.raises(KeyboardInterrupt):
        samples(source(), 9)
    assert [sample.tokens().tolist() for sample in samples(source(), 9)] == whole
    assert next(calls) == 5  # two before, the one cut short, and one after


def test_data_is_never_reused_for_another_target_template_or_prompts(folder):
    target, keys = folder / "target", [source().key()]
    assert source(folder=target).key() == keys[0]  # a copy is the same target
    keys += [source([Prompt.of(text)]).key() for text in "ab"]
    keys += [source(**chat).key() for chat in ({"system": "s"}, {"thinking": True}, {"raw": True})]
    stored = weights(target)
    stored["model.norm.weight"][0] += 1
    save_file(stored, target / "model.safetensors")
    keys.append(source(folder=target).key())
    (target / "chat_template.jinja").write_text("{{ messages[0].content }}", encoding="utf-8")
    keys.append(source(folder=target).key())
    assert len(set(keys)) == len(keys)


def test_either_drafter_reuses_the_data(cli, monkeypatch):
    cli("train", *TINY, "--steps", 1)
    monkeypatch.setattr(preparing, "write_rows", None)
    assert "reusing 8 prepared" in cli("train", *TINY, "--steps", 1, "--drafter", "dflash").err


def test_stored_features_train_like_those_computed_on_the_fly(cli):
    losses = []
    for name, gb in (("stored", 1), ("fly", 0)):
        cli(
            "train",
            *TINY,
            "--steps",
            5,
            "--out",
            name,
            "--data",
            f"{name}-data",
            "--feature-gb",
            gb,
        )
        assert bool(list(Path(f"{name}-data").glob("*/*.layer*"))) == bool(gb)
        log = json_lines(Path(name, "log.jsonl").read_text(encoding="utf-8"))
        losses.append([line["loss"] for line in log if "loss" in line])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    cli("train", *TINY, "--steps", 1, "--data", "fly-data")  # now there is room, so they are added
    assert list(Path("fly-data").glob("*/*.layer*"))


def test_features_leave_half_of_the_disk_that_was_free(monkeypatch):
    def used(folder):
        return sum(path.stat().st_size for path in Path(folder).glob("*.layer*"))

    monkeypatch.setattr(preparing, "CPU_BATCH", 2)
    samples(source(), 20, "all")
    disk, usage = used("all"), shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda at: usage._replace(free=disk - used(at)))
    assert len(samples(source(), 20)) == 20 and 0.3 * disk < used("data") < 0.51 * disk


def test_the_scored_tokens_stand_for_the_whole_vocabulary():
    writer, vocabulary = source(), torch.arange(0, 40, 2)
    batches = Batches(samples(writer, 4), writer.target, (0, 3), vocabulary, 2, 3, 0, [range(2)])
    batch, again, other = (next(batches(step))[0] for step in (0, 0, 2))
    assert batch.log_counts.exp().sum() == pytest.approx(512) and len(batch.scored) < 512
    assert torch.isin(vocabulary, batch.scored).all()
    assert torch.isin(batch.tokens[0, : batch.lengths[0]], batch.scored).all()
    assert all(map(torch.equal, batch, again)) and not batch.anchors.equal(other.anchors)


def trained_on(monkeypatch):
    """Collects each step's texts."""
    steps, collate = [], Batches.collate

    def watched(self, chosen, rng):
        if torch.is_grad_enabled():  # or else they are those held out
            steps.append({tuple(sample.tokens().tolist()) for sample in chosen})
        return collate(self, chosen, rng)

    monkeypatch.setattr(Batches, "collate", watched)
    return steps


@pytest.mark.parametrize("kind", ["dflare", "eagle3"])
def test_a_long_run_trains_on_new_lots_and_goes_on_without_them(cli, monkeypatch, kind):
    flags, steps = (*TINY, "--drafter", kind, "--passes", 2, "--steps", 12), trained_on(monkeypatch)
    starts, row = set(), Source.row
    monkeypatch.setattr(Source, "row", lambda self, i: starts.add(self.first) or row(self, i))
    whole = cli("train", *flags, "--out", "whole", "--data", "whole-data")
    assert starts == {n * 2**32 for n in range(4)}  # no two lots share a sample's number
    lots = [set().union(*steps[start : start + 4]) for start in (0, 4, 8)]
    held_out = {
        tuple(s.tokens().tolist())
        for f in Path("whole-data").glob("*")
        if "lot" not in f.name
        for shard in read_shards(f)
        for s in shard.samples
    }
    assert [*map(len, lots), len(held_out)] == [8, 8, 8, 8]
    assert len(held_out.union(*lots)) > 24  # so small a target writes a few texts twice
    assert len(list(Path("whole-data").glob("lot-*"))) == 1 and "lot 3" not in whole.err

    with monkeypatch.context() as patch:
        at_step(patch, 6, lambda run: run.signals.append(2))
        cli("train", *flags, "--out", "stopped", ok=False)
    shutil.copytree("stopped", "checkpoint")
    shutil.rmtree("out/data")
    assert "lot 0" not in cli("train", "--resume", "--out", "stopped").err
    assert same_tensors(weights("whole", "state.tensors"), weights("stopped", "state.tensors"))

    # As after a kill: the checkpoint is from a lot that has been deleted. The later one is kept.
    shutil.copytree("checkpoint", "stopped", dirs_exist_ok=True)
    Path("stopped/model.safetensors").write_bytes(b"")
    assert cli("train", "--resume", "--out", "stopped").err.count("reusing 8 prepared") == 1
    assert same_tensors(weights("whole"), weights("stopped"))


def test_an_hour_is_a_long_run_whose_clock_sizes_its_lots(cli, monkeypatch):
    monkeypatch.setattr(Source, "batch_size", lambda self, start, taps: 8 * (start < 16))
    at_step(monkeypatch, 33, lambda run: run.signals.append(2))
    flags = (*TINY[:2], *TINY[4:], "--minutes", 60)
    assert "lot 1 has" in cli("train", *flags, ok=False).err
    assert read_json(Path("out/dflare/training.json"))["flags"]["passes"] == 3
    assert "--passes" in cli("train", *flags, "--passes", 2, "--prompts", "p.txt", ok=False).err


def test_a_warm_start_draws_samples_that_it_has_not_seen(cli, monkeypatch):
    seen, steps = [], trained_on(monkeypatch)
    for out, init in (("a", ()), ("b", ("--init", "a")), ("c", ("--init", "b"))):
        cli("train", *TINY, "--steps", 2, "--out", out, *init)
        seen.append(set().union(*steps))
        steps.clear()
    assert len(set().union(*seen)) == sum(map(len, seen)) == 21
    shutil.rmtree("out/data")
    cli("train", "--resume", "--out", "b", "--steps", 4)
    assert set().union(*steps) == seen[1]


def test_long_runs_draw_openings_that_seldom_repeat(smol):
    chat = Chat(smol)

    def openings(first):
        writer = Source(None, chat, None, 16, 256, first)
        return [chat.tokenizer.decode(writer.row(i).tokens) for i in range(1000)]

    narrow, wide = openings(0), openings(2**32)
    assert len(set(wide)) > 1.5 * len(set(narrow)) and wide == openings(2**32)
    assert not any({*"{|}"} & {*text.removeprefix(chat.frame()[0])} for text in wide)
