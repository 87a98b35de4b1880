"""The notebooks and the docs. Blocks that begin with >>> run as doctests."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

from icljax import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda p: p.stem)
def test_a_notebook_runs_and_draws(path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.setenv("ICLJAX_SMALL", "1")
    names, cells = {}, json.loads(path.read_text(encoding="utf-8"))["cells"]
    for cell in cells:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), f"{path.name}:{cell['id']}", "exec"), names)
    saved = [
        out
        for cell in cells
        for out in cell.get("outputs", ())
        if "image/png" in out.get("data", ())
    ]
    assert len(names["plt"].get_fignums()) == len(saved) > 0
    names["plt"].close("all")


def test_the_readme_shows_the_quickstart_and_it_draws():
    script = ROOT / "examples/quickstart.py"
    others = re.findall(r"```python\n(?!>>>)(.*?)```", TEXT, re.DOTALL)
    assert others == [script.read_text(encoding="utf-8")]  # every other block is a doctest
    matplotlib.use("agg")
    names = runpy.run_path(str(script))
    names["plt"].close("all")
    assert abs(names["out"].mean - names["exact"].mean).max() < 0.01
    assert Path("quickstart.png").exists()


def test_the_readme_and_the_site_list_every_page():
    pages = {page.relative_to(ROOT).as_posix() for page in PAGES[1:]}
    for index in ("README.md", "mkdocs.yml"):
        text = (ROOT / index).read_text(encoding="utf-8")
        assert not {page for page in pages if page not in text}, index


def test_the_config_example_is_from_the_examples():
    (config,) = re.findall(r"```toml\n(.*?)```", TEXT, re.DOTALL)
    assert config in (ROOT / "examples/binned-gp.toml").read_text(encoding="utf-8")


def test_the_commands_parse():
    commands = re.findall(r"^    icljax ([^#\n]*)", TEXT, re.MULTILINE)
    assert commands
    for command in commands:
        cli._parser().parse_args(shlex.split(re.sub(r"\[.*?\]", "", command)))
    targets = re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split()
    assert set(re.findall(r"(?:^    |`)make ([\w-]+)", TEXT, re.MULTILINE)) <= set(targets)


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda p: p.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    for file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_tables_are_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["write_tables.py", "--check"])
    runpy.run_path(str(ROOT / "benchmarks/write_tables.py"), run_name="__main__")


@pytest.mark.slow
def test_the_accelerator_script_records_its_figures_and_its_failures(tmp_path, monkeypatch):
    script = [sys.executable, ROOT / "benchmarks/accelerator/run.py", "--small", "--out", tmp_path]
    subprocess.run([*script, "solvers"], check=True)
    (case,) = json.loads(next(tmp_path.glob("solvers-*.json")).read_text())["cases"]
    assert all(case[name]["error"] < 1e-3 for name in ("cholesky", *case["depths"]))
    monkeypatch.setenv("JAX_PLATFORMS", "nothing")
    assert subprocess.run([*script, "step"], capture_output=True).returncode == 1
    outcomes = json.loads((tmp_path / "accelerator.json").read_text())
    assert [part["outcome"] for part in outcomes.values()] == ["passed", "failed"]
