"""The manual's commands parse, and the names and links in it exist."""

import json
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import FOLDERS, ROOT, json_lines

from ablate import AblateFlags
from lab import tables
from lab.figures import FigureFlags
from lab.gpu_check import CheckFlags
from lab.race import CompareFlags
from support.flags import BenchFlags, SampleFlags, TrainFlags, parse

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", ROOT / "bundled/README.md", *ROOT.glob("docs/*.md"))
}
TEXT = "\n".join(PAGES.values()).replace("\\\n", " ")
FLAGS = {"train": TrainFlags, "sample": SampleFlags, "bench": BenchFlags, "gpu_check": CheckFlags}
FLAGS |= {"ablate": AblateFlags, "figures": FigureFlags, "race": CompareFlags}


def test_every_command_parses():
    before = r"python |python -m lab\.|nanodflash |node \d+ "
    commands = re.findall(rf"(?:{before})({'|'.join(FLAGS)})(?:\.py)?\b([^`\n>;]*)", TEXT)
    assert {name for name, _ in commands} == FLAGS.keys()
    for name, arguments in commands:
        arguments = arguments.replace("--help", "").replace("$wide", "")
        arguments = re.sub(r"\$s\b", "1", arguments.replace('"$@"', ""))
        parse(FLAGS[name], None, shlex.split(arguments, comments=True))


@pytest.mark.parametrize("page", tables.PAGES)
def test_the_tables_are_those_of_the_records(page):
    assert "<!--" in PAGES[ROOT / page] and tables.refilled(ROOT, page) == PAGES[ROOT / page]


@pytest.mark.parametrize("name, size", [("depth", 2), ("methods", 3), ("ideas", 99), ("recipe", 2)])
def test_the_claims_verdicts_are_those_of_their_exams(cli, monkeypatch, name, size):
    monkeypatch.chdir(ROOT / "docs/runs")
    rows = json_lines(Path(f"{name}.jsonl").read_text(encoding="utf-8"))
    for kept in (rows[i : i + size] for i in range(0, len(rows), size)):
        done = cli("ablate", "--json", "--compare", *(row["drafter"] for row in kept))
        for found, row in zip(json_lines(done.out), kept, strict=True):
            assert found["seeds"] == row["seeds"] == 3 and found.get("verdict") == row.get(
                "verdict"
            )
            for key in row.keys() & {"interval", "difference_interval"}:
                assert found[key] == pytest.approx(row[key])


@pytest.mark.parametrize("diff", sorted(ROOT.glob("docs/ideas/*.diff")), ids=lambda path: path.stem)
def test_each_idea_applies_and_has_its_line_in_the_table(diff):
    added = re.findall(r"(?m)^\+(?!\+)", diff.read_text(encoding="utf-8"))
    assert f"(ideas/{diff.name}) | {len(added)} |" in TEXT and f"| ideas/{diff.stem} " in TEXT
    subprocess.run(["git", "apply", "--check", diff], cwd=ROOT, check=True)


def test_a_table_is_refilled_from_its_record():
    def row(title, method, speed, tau, gaps):
        same = {"identical": 2 - len(gaps), "prompts": 2, "logit_gaps": gaps, "temperature": 0}
        speeds = {"tokens_per_second": speed, "speed_up": speed / 10, "tau": tau}
        return json.dumps({"set": title, "method": method} | speeds | same) + "\n"

    Path("docs/runs").mkdir(parents=True)
    rows = row("mbpp", "ours", 20, 3, []) + row("mine", "ours", 80, 1, [0.5])
    Path("docs/runs/my-run.jsonl").write_text(rows, encoding="utf-8")
    Path("page").write_text("a\n<!-- speeds my-run -->\n| old |\n\nb\n", encoding="utf-8")
    a, _, header, _, line, _, b = tables.refilled(Path(), "page").splitlines()
    assert (a, b) == ("a", "b")
    assert [*zip(*(re.split(r" *\| *", x)[2:-1] for x in (header, line)), strict=True)] == [
        ("MBPP", "20.0 (2.00×), τ 3.00"),
        ("mine", "80.0 (8.00×)"),
        ("mean", "4.00×"),
        ("identical", "3/4, gaps ≤ 0.5"),
    ]


@pytest.mark.skipif(not shutil.which("sh"), reason="run.sh needs a shell")
def test_run_sh_runs_the_chosen_commands_of_the_page_and_keeps_only_whole_records():
    for folder in (".venv/bin", "docs/runs", "lab"):
        Path(folder).mkdir(parents=True)
    shutil.copy(ROOT / "run.sh", ".")
    for name in (
        "pyproject.toml",
        ".venv/installed-dev",
        "lab/__init__.py",
        "lab/tables.py",
        "lab/figures.py",
    ):
        Path(name).touch()
    Path(".venv/bin/python").symlink_to(sys.executable)
    blocks = {"Set-up": "x=1", "One": "echo $x > a.jsonl", "Two": "false > a.jsonl"}
    page = "".join(f"## {title}\nfalse\n```sh\n{code}\n```\n" for title, code in blocks.items())
    Path("docs/benchmarks.md").write_text(page, encoding="utf-8")
    for words, status in ((["Three"], 2), (["One"], 0), (["Two"], 1), ([], 1)):
        assert subprocess.run(["sh", "run.sh", "bench", *words]).returncode == status
        kept = [path.read_text(encoding="utf-8") for path in Path("docs/runs").iterdir()]
        assert kept == ["1\n"] * (status != 2)


def test_every_flag_in_the_text_exists():
    known = {
        name.replace("_", "-") for kind in FLAGS.values() for name in kind.__dataclass_fields__
    }
    assert set(re.findall(r"`--(?:no-)?([\w-]+)", TEXT)) - known <= {"help"}


def test_the_readme_maps_every_folder_and_file_at_the_root():
    names = [f"{name}/" for name in FOLDERS] + [path.name for path in ROOT.glob("*.py")]
    mapped = re.findall(r"(?m)^(?:\| \[)?(\w+(?:/|\.py))[] ]", PAGES[ROOT / "README.md"])
    assert sorted(mapped) == sorted([*names, "bundled/", "docs/", "tests/"])


def test_the_manual_stays_short():
    assert len(TEXT.split()) - len(PAGES[ROOT / "bundled/README.md"].split()) <= 9500


def test_every_name_exists():
    table = PAGES[ROOT / "docs/hacking.md"].split("## Which command")[1].split("\n## ")[0]
    names = re.findall(r"`(\w+(?:\.\w+)+)`", PAGES[ROOT / "docs/papers.md"] + table)
    assert len(names) > 20
    for name in names:
        assert (ROOT / name).exists() if name.endswith(".py") else pkgutil.resolve_name(name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_link_leads_somewhere(page):
    assert "@@" not in re.sub(r"(?m)^@@ -.* @@$", "", PAGES[page])  # but in a diff
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / file).resolve() if file else page
        assert path.exists(), file
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", tables.PAGES)
def test_a_figure_that_was_changed_by_hand_is_noticed(page):
    shutil.copytree(ROOT / "docs/runs", "docs/runs")
    changed = re.sub(r"(?s)(<!-- (?!machine).*?\d\.)(\d)", r"\g<1>0\2", PAGES[ROOT / page], count=1)
    Path(page).write_text(changed, encoding="utf-8")
    assert tables.refilled(Path(), page) == PAGES[ROOT / page] != changed
