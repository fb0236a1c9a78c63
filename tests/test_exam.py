"""Did it help? The exam, what a run remembers of its code, and the comparison's statistics."""

import itertools
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import helpers
import pytest
import torch
from helpers import (
    REFERENCE,
    ROOT,
    at_step,
    copy_source,
    edit_json,
    json_lines,
    same_tensors,
    tiny_drafter,
    tiny_target,
    weights,
)
from torch import nn

import drafter
from data.generate import batch_features
from drafter import Drafter
from lab import figures
from sample import load
from speculative import Proposer
from support import release
from support.files import read_json
from support.measure import measure
from trainer import exam as exams
from trainer.exam import replay

TEXTS = (ROOT / "data/exam.txt").read_text(encoding="utf-8").splitlines()
TINY = (*helpers.TINY, "--exam", 4)
SHORT = ("--prompt", "Hi", "--max-new-tokens", 2, "--paper")


@pytest.fixture
def longer(monkeypatch):
    monkeypatch.setattr(exams, "TOKENS", 16)


def simulated(mean, seeds, hardness, seed_noise):
    """Exams of 64 tokens a prompt. Prompts differ by 20%, and a seed's luck on one by 8%."""
    noise = seed_noise * torch.randn(seeds, 1) + 0.08 * torch.randn(seeds, 64)
    rounds = (63 / (mean * (hardness + noise).exp())).round()
    return [{"tokens": [63] * 64, "rounds": row} for row in rounds.tolist()]


@pytest.mark.parametrize("seeds, seed_noise", [(3, 0.015), (3, 0.05), (5, 0.003), (1, 0)])
def test_one_verdict_in_twenty_on_equal_drafters_is_wrong(seeds, seed_noise):
    wrong = missed = 0
    truth = 1.7 / torch.tensor((0.2**2 + 0.08**2) / 2).exp()
    for _ in range(600):
        hardness = 0.2 * torch.randn(64)
        groups = [simulated(1.7, seeds, hardness, seed_noise) for _ in range(2)]
        low, high = exams.estimate(*groups)[1]
        wrong += not low <= 0 <= high
        low, high = exams.estimate(groups[0])[1]
        missed += not low <= truth <= high
    assert 0.02 < wrong / 600 < 0.08 and 0.01 < missed / 600 < 0.08


def test_a_gain_of_five_percent_is_found_with_three_seeds():
    found = 0
    for _ in range(200):
        hardness = 0.2 * torch.randn(64)
        groups = [simulated(mean, 3, hardness, 0.01) for mean in (1.7, 1.7 * 1.05)]
        found += exams.estimate(*groups)[1][0] > 0
    assert found > 0.85 * 200


def test_students_t_is_that_of_the_tables():
    found = [exams._student(freedom) for freedom in (1, 2, 4, 63)]
    assert found == pytest.approx([12.706, 4.303, 2.776, 1.998], rel=2e-3)


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_the_exam_has_the_rounds_of_real_decoding(kind, longer):
    folder = REFERENCE / kind if kind == "dflash" else ROOT / "tests/released/e1ab0c2/run/eagle3"
    model = load(REFERENCE / "target", folder, paper=True, device="cpu", max_new_tokens=16)
    order = random.Random(0).sample(TEXTS, 64)
    real = [measure(model.rounds(model.encode(text))).accepted for text in order[:12]]
    exam = exams.sit(model.decoder.proposer, model.setup.chat, 12)
    found = zip(exam["tokens"], exam["rounds"], strict=True)
    assert [*found] == [(sum(gains), len(gains)) for gains in real]
    assert len({*TEXTS}) == 64 and sum(exam["tokens"]) > sum(exam["rounds"])


def test_a_mask_that_leaks_finds_nothing_to_see_in_a_replay(monkeypatch):
    monkeypatch.setattr(drafter, "sees", lambda anchor, query, key, S, B: anchor + query + key >= 0)
    blocks, proposer = [], Proposer(target := tiny_target(), tiny_drafter(target))
    proposer.drafter.register_forward_hook(lambda _, x, y: blocks.append(y))
    features = torch.randn(2, 6, 2, 16).double()
    features[1, :4] = features[0, :4]
    for each in features:
        replay(proposer, torch.arange(6), each, 4)
    assert blocks[0].equal(blocks[1])


def test_a_run_ends_with_the_exam_which_changes_nothing_that_it_learns(cli, longer):
    out = cli("train", *TINY, "--steps", 4, "--out", "sat").out
    cli("train", *TINY, "--steps", 4, "--out", "skipped", "--exam", 0, "--evaluations", 1)
    assert same_tensors(weights("sat", "state.tensors"), weights("skipped", "state.tensors"))
    exam, log = (
        read_json(Path("sat/exam.json")),
        json_lines(Path("sat/log.jsonl").read_text("utf-8")),
    )
    tau = sum(exam["tokens"]) / sum(exam["rounds"])
    assert f"τ {tau:.3f} (95%" in out and log[-1]["exam_tau"] == pytest.approx(tau)
    assert len(exam["rounds"]) == 4 and not Path("skipped/exam.json").exists()
    losses = [line["held_out_loss"] for line in log]
    assert losses[0] > losses[-1] == losses[-2] and f"held-out loss {losses[-1]:.2f}" in out
    assert len([*Path("cache/exams").iterdir()]) == len([*Path("out/data").iterdir()]) == 1


def test_the_held_out_loss_shows_overfitting(cli):
    cli("train", *TINY, "--samples", 2, "--batch", 1, "--steps", 60, "--lr", 0.01, "--paper")
    last = json_lines(Path("out/dflare/log.jsonl").read_text(encoding="utf-8"))[-2]
    assert last["held_out_loss"] > last["loss"] + 1


def compared(cli, *names):
    done = cli("ablate", "--json", "--compare", *names)
    return json_lines(done.out), done.err


def test_the_comparison(cli, folder, longer):
    for seed in range(2):
        cli("train", *TINY, "--steps", 1, "--seed", seed, "--out", f"barely/{seed}")
    cli("train", *TINY, "--steps", 1, "--out", "again")
    cli("train", *TINY, "--steps", 2, "--taps", 0, "--out", "blind")
    before = sorted(folder.rglob("*"))
    (barely, good), err = compared(cli, "barely", folder / "dflare")
    assert barely["seeds"] == 2 and barely["tau"] < 1.2 and "difference" not in barely
    assert good["difference"] == pytest.approx(good["tau"] - barely["tau"])
    assert good["verdict"] == "better" and 0 < good["difference_interval"][0] < good["difference"]
    assert "takes it now" in err and before == sorted(folder.rglob("*"))

    (_, again, blind), err = compared(cli, "barely/0", "again", "blind")
    assert (again["difference"], again["difference_interval"], again["differs"]) == (0, [0, 0], {})
    assert (again["verdict"], blind["verdict"]) == (
        "the weights are identical",
        "one seed cannot tell",
    )
    assert len(barely["taus"]) == 2 and sum(barely["taus"]) / 2 == pytest.approx(barely["tau"])
    assert 1 + sum(good["accepted_by_slot"]) == pytest.approx(good["tau"])
    assert blind["differs"] == {"--taps": "9 → 0", "steps": "1 → 2"}
    assert err.count("unequal steps") == 1 and "takes it" not in err
    out = cli("ablate", "--compare", "barely", "again", "--plot", "curves.png").out
    assert "weights are identical" in out and Path("curves.png").stat().st_size > 5000

    shutil.copy("blind/exam.json", "again")  # of other weights
    assert "takes it now" in compared(cli, "barely", "again")[1]
    for changes, cause in (
        ({"target": "0"}, "another target"),
        ({"answers": [1, 2, 3, 4]}, "another exam"),
        (dict.fromkeys(("answers", "tokens", "rounds"), [1]), "another exam"),
        ({"tokens": [1]}, "damaged"),
        ({"version": 2}, "Upgrade"),
        ({"version": None}, "damaged. Delete it, and the drafter takes the exam again"),
        ({"rounds": [0] * 4}, "damaged"),
        ({"rounds": [99] * 4}, "damaged"),
    ):
        shutil.copy("barely/1/exam.json", "saved")
        edit_json(Path("barely/1/exam.json"), **changes)
        assert cause in cli("ablate", "--compare", "blind", "barely", ok=False).err
        shutil.copy("saved", "barely/1/exam.json")
    os.truncate("barely/1/exam.json", 40)
    assert "damaged. Delete it" in cli("ablate", "--compare", "blind", "barely", ok=False).err
    assert "holds no drafter" in cli("ablate", "--compare", "barely", "cache", ok=False).err


def test_a_drafter_without_features_reads_the_embeddings(cli):
    cli("train", *TINY, "--steps", 2, "--taps", 0)
    model = load(device="cpu", paper=True)
    ids, target = torch.tensor([[5, 6]]), model.target
    features = target(ids, torch.arange(2), torch.ones(2, 2) > 0, None, model.drafter.config.taps)[
        1
    ]
    assert batch_features(target, ids, [-1]).equal(features.bfloat16())
    assert features.equal(target.embed_tokens(ids)[:, :, None]) and model.generate(
        "Hi", max_new_tokens=3
    )


@pytest.mark.parametrize("git", ["committed", "uncommitted", "absent"])
def test_a_run_remembers_its_code(cli, git):
    def run_git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words]
        return subprocess.check_output(command, cwd="clone", text=True)

    copy_source(Path("clone"))
    if git != "absent":
        run_git("init", "-q"), run_git("add", "."), run_git("commit", "-qm", "release")
    cli("train", *TINY, "--steps", 1, "--out", "base")
    source = Path("clone/drafter.py").read_text(encoding="utf-8")
    late = "from my_mask import GAP\n\n    before_anchor = key < anchor - GAP"
    Path("clone/drafter.py").write_text(
        source.replace("before_anchor = key < anchor", late), encoding="utf-8"
    )
    for name in ("my_mask", "unused"):
        Path(f"clone/{name}.py").write_text("GAP = 1\n", encoding="utf-8")
    if git == "committed":
        run_git("add", "."), run_git("commit", "-qm", "mine")
    words = [*map(str, TINY), "--steps=1", "--out=mine", "--device=cpu", "--evaluations=0"]
    subprocess.run([sys.executable, "clone/train.py", *words], check=True)
    base, mine = (read_json(Path(name, "code.json")) for name in ("base", "mine"))
    assert base["edits"] == {} and [*mine["edits"]] == ["drafter.py", "my_mask.py"]
    assert base["hash"] != mine["hash"]
    assert mine["commit"] == (None if git == "absent" else run_git("rev-parse", "HEAD").strip())
    added = re.findall(r"(?m)^\+(?!\+).+", mine["diff"])
    assert "+GAP = 1" in added and (len(added) == 3) == (git != "absent")
    assert "mine/code.json has its diff" in cli("sample", "--drafter", "mine", *SHORT).err
    assert "other code" in cli("train", "--resume", "--out", "mine", "--steps", 2).err
    assert read_json(Path("mine/code.json"))["diff"] == mine["diff"]
    assert read_json(Path("mine/exam.json"))["edits"] == mine["edits"]
    assert compared(cli, "base", "mine")[0][1]["differs"]["code"] == "drafter.py, my_mask.py"
    edit_json(Path("base/code.json"), hash="of an older release")
    assert "warning" not in cli("sample", "--drafter", "base", *SHORT).err


def test_copies_and_unfinished_runs_are_no_seeds(cli, monkeypatch):
    quick = ("train", *TINY, "--evaluations", 0, "--steps", 3)
    for name, seed in (("a/0", 0), ("b/2", 2)):
        cli(*quick, "--seed", seed, "--out", name)
        shutil.copytree(name, f"{name}-again"), shutil.copytree(name, f"{name}-once-more")
    with monkeypatch.context() as patch:
        at_step(patch, 1, lambda run: run.signals.append(2))
        cli(*quick, "--seed", 5, "--out", "b/stopped", ok=False)
    (a, b), err = compared(cli, "a", "b")
    assert (a["seeds"], b["seeds"], b["verdict"]) == (1, 1, "one seed cannot tell")
    assert "counts once" in err and "b/stopped is unfinished" in err
    assert "b/stopped is unfinished" in cli("ablate", "--compare", "a", "b/stopped", ok=False).err
    cli("train", "--resume", "--out", "b/stopped")
    with open("a/0/log.jsonl", "a", encoding="utf-8") as log:
        log.write('{"step": 4, "held_o')
    done = cli("ablate", "--json", "--compare", "a", "b", "--plot", "p.png")
    assert json_lines(done.out)[1]["seeds"] == 2 and Path("p.png").exists()


def test_a_run_with_no_exam_and_an_edit_that_did_not_run(cli):
    quick = ("train", *TINY, "--evaluations", 0, "--steps", 2)
    (
        cli(*quick, "--out", "base"),
        cli(*quick, "--exam", 0, "--lr", 0.01, "--steps", 3, "--no-decay", "--out", "other"),
    )
    assert compared(cli, "base", "other")[0][1]["differs"] == {
        "--lr": "0.003 → 0.01",
        "--no-decay": "False → True",
        "steps": "2 → 3",
    }
    edit_json(shutil.copytree("base", Path("edited")) / "exam.json", edits={"train.py": "0"})
    verdict = compared(cli, "base", "edited")[0][1]["verdict"]
    assert verdict == "the weights are identical, so the edit did not run"


def test_six_seeds_of_one_recipe_differ_in_no_way(cli, monkeypatch):
    monkeypatch.setattr(exams, "TOKENS", 24)
    for seed in range(6):
        flags = (
            "--samples",
            16,
            "--steps",
            45,
            "--exam",
            16,
            "--layers",
            1,
            "--block",
            4,
            "--head-width",
            0,
        )
        cli("train", *TINY, *flags, "--evaluations", 0, "--seed", seed, "--out", f"all/{seed}")
    rows = []
    for others in itertools.combinations(range(1, 6), 2):
        for seed in range(6):
            shutil.copytree(f"all/{seed}", f"{others}/{seed in (0, *others)}/{seed}")
        rows.append(compared(cli, f"{others}/True", f"{others}/False")[0][1])
    assert len({row["difference"] for row in rows}) == 10 and rows[0]["tau"] > 1.1
    assert sum(row["verdict"] != "no clear difference" for row in rows) <= 1


@pytest.mark.parametrize(
    "seeds", [((0, 1, 2), (0, 1, 2)), ((0, 1, 2), (1, 2, 3, 4)), ((0, 1, 2), (7,))]
)
def test_shared_seeds_are_paired(seeds):
    """A seed's luck is the same on both sides, but for a little."""
    wrong = found = 0
    for _ in range(400):
        hardness, luck = 0.2 * torch.randn(64), 0.05 * torch.randn(8)

        def side(which, mean, hardness=hardness, luck=luck):
            return [
                simulated(mean, 1, hardness + luck[s], 0.01)[0] | {"flags": {"seed": s}}
                for s in which
            ]

        low, high = exams.estimate(base := side(seeds[0], 1.7), side(seeds[1], 1.7))[1]
        wrong += not low <= 0 <= high
        found += exams.estimate(base, side(seeds[1], 1.7 * 1.05))[1][0] > 0
    assert wrong / 400 < 0.1 and (found / 400 > 0.6) == (seeds[0] == seeds[1])


@pytest.mark.parametrize("file", ["model.py", "data/generate.py"])
def test_code_that_writes_other_responses_shares_none(cli, monkeypatch, file):
    cli("train", *TINY, "--steps", 1, "--out", "base")
    monkeypatch.setattr(release, "ROOT", copy_source(Path("clone").absolute()))
    with open(Path("clone", file), "a", encoding="utf-8") as source:
        source.write("EDITED = True\n")
    cli("train", *TINY, "--steps", 1, "--out", "mine")
    assert len([*Path("cache/exams").iterdir()]) == len([*Path("out/data").iterdir()]) == 2


def test_one_prompt_gives_no_verdict(cli):
    cli("train", *TINY, "--steps", 1, "--exam", 1)
    assert "cannot tell" in compared(cli, "out/dflare", REFERENCE / "dflare")[0][1]["verdict"]


def test_the_released_hashes_are_those_of_todays_files():
    assert release.edits(*release.sealed()) == {}


def test_no_hidden_rule_decides_how_an_added_module_learns(cli, monkeypatch):
    build, fuse, starts = Drafter.__init__, Drafter.fuse, []

    def with_more(self, config):
        build(self, config)
        self.gate, self.fusion_gate, self.idle = (nn.Linear(64, 64, bias=False) for _ in range(3))
        nn.init.zeros_(self.gate.weight), nn.init.zeros_(self.layers[0].mlp.down_proj.weight)

    def gated(self, features):
        starts.append(float(self.gate.weight.detach().abs().max()))
        return [z + self.gate(z) + self.fusion_gate(z) for z in fuse(self, features)]

    monkeypatch.setattr(Drafter, "__init__", with_more)
    monkeypatch.setattr(Drafter, "fuse", gated)
    err = cli("train", *TINY, "--steps", 3, "--lr", 0.002).err
    assert starts[0] == 0 < starts[-1]
    assert re.findall(r"(?m)(?:drafter\.\S+ is new|warning: the|optimizer).*$", err) == [
        "optimizer.initialise replaces the start that layers.0.mlp.down_proj was given",
        "drafter.gate.weight is new: it gets Muon, at a peak rate of 0.002",
        "drafter.fusion_gate.weight is new: it gets AdamW, at a peak rate of 0.02",
        "warning: the loss does not use drafter.idle.weight, so it will not learn",
    ]
    assert "at step 3" in cli("train", "--resume", "--steps", 4).err


@pytest.mark.parametrize("kind", ["dflash", "dflare", "eagle3"])
def test_an_unedited_run_has_nothing_to_explain(cli, kind):
    err = cli("train", *TINY, "--steps", 1, "--drafter", kind).err
    assert not re.search("is new|warning|replaces", err)


def test_a_drafters_pictures_are_its_own_and_leave_the_manuals(cli):
    cli("train", *TINY, "--steps", 1)
    figures.main(["--drafter", "out/dflare"])
    assert {path.name for path in Path("out/figures").iterdir()} == {"training.png", "fusion.png"}
    assert not Path("docs").exists()
