"""The drafter that comes with the project, and the pictures that are drawn from its runs."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import REFERENCE, ROOT

from errors import UserError
from formats.hub import BUNDLED
from formats.locate import find_drafter
from formats.tokenizer import Tokenizer
from lab import figures


def test_with_no_training_it_drafts_well_and_changes_nothing(cli, smol):
    command = ("sample", "--prompt", "Write a Python function that reverses a string.", "--json")
    drafted = cli(*command, "--max-new-tokens", 32, "--tree-size", 6)
    plain = cli(*command, "--max-new-tokens", 32, "--drafter", "none")
    assert "drafter bundled (DFlare)" in drafted.err
    found = json.loads(drafted.out)
    assert found["token_ids"] == json.loads(plain.out)["token_ids"]
    assert sum(found["accepted"]) / len(found["accepted"]) > 2


def test_it_is_small():
    assert 0 < sum(path.stat().st_size for path in BUNDLED.iterdir()) <= 24_000_000


def test_it_stands_in_only_until_the_user_trains_one():
    assert find_drafter(None, None) == find_drafter("dflare", None) == BUNDLED
    assert find_drafter(None, str(REFERENCE / "target")) is None
    shutil.copytree(BUNDLED, "out/mine")
    assert find_drafter(None, None) == find_drafter("dflare", None) == Path("out/mine")
    assert find_drafter("bundled", None) == BUNDLED


def test_the_manuals_pictures_are_drawn_from_the_recorded_runs(smol):
    image = pytest.importorskip("matplotlib.image")
    figures.main(["--out", "pictures"])
    drawn = {path.name: path.read_bytes() for path in Path("pictures").iterdir()}
    assert drawn.keys() == {path.name for path in (ROOT / "docs/figures").iterdir()}
    for name in drawn:  # other versions of matplotlib shift the text a little
        ours, kept = (
            image.imread(Path(folder, name)) for folder in ("pictures", figures.DOCS / "figures")
        )
        assert ours.shape == kept.shape and abs(ours - kept).mean() < 0.3 * abs(1 - kept).mean(), (
            name
        )


def test_a_picture_plots_the_figures_that_it_is_given():
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots(3)
    log = [{"seconds": 60}, {"seconds": 180, "tau": 2.5}, {"seconds": 200, "tau": 9, "speed_up": 1}]
    figures.training(axes[0], log)
    rows = [{"method": m, "set": "s", "accepted_by_slot": [0.5, 0.25]} for m in ("ours", "paper")]
    figures.slots(axes[1], rows)
    figures.drafting(
        axes[2], [{"method": "m", "draft_ms": 2.0} | row for row in ({}, {"drafts": 3})]
    )
    plotted = [[line.get_xydata().tolist() for line in a.lines] for a in axes]
    assert plotted == [[[[2, 2.5]]], [[[1, 50], [2, 25]]], [[[3, 2]]]]


def test_an_answer_is_cut_into_its_rounds():
    tokenizer = Tokenizer(REFERENCE / "target")
    ids = [token for letter in "abcdef" for token in tokenizer.encode(letter)]
    found = list(figures.pieces({"token_ids": ids, "accepted": [3, 2]}, tokenizer))
    assert found == list(zip("abcdef", [0, 1, 1, 1, 2, 2], [1, 0, 0, 1, 0, 1], strict=True))


@pytest.mark.parametrize(
    "text", ["", "text", "[1]", "{}", '{"accepted": 3}', '{"accepted": [NaN]}']
)
def test_a_file_that_is_no_record_is_named(text, smol):
    Path("run.jsonl").write_text(text, encoding="utf-8")
    pytest.importorskip("matplotlib")
    with pytest.raises(UserError, match="cannot draw answer.png"):
        figures.main(["--drafter", "bundled", "--sample", "run.jsonl"])
    assert not [*Path("out").rglob("*.png")]
