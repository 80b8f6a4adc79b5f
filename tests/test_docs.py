"""Runs the `python` blocks of each page, in order, as a reader would."""

import re
import shutil
from pathlib import Path

import matplotlib
import pytest

import pymc_probnum as pmp

ROOT = Path(__file__).parents[1]
EXAMPLE = "case_studies/signalling"  # the PEtab problem that the manual reads
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SLOW = "README", "event-tables", "checking", "sampling", "randomised"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
    ids=lambda page: str(page.relative_to(ROOT)),
)
@pytest.mark.filterwarnings("ignore:Numba will use object mode to run DifferentialEquation")
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / EXAMPLE, tmp_path / EXAMPLE)
    namespace = {"__name__": "example"}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), namespace)


def test_the_reference_lists_every_public_name():
    listed = re.findall(
        r"^::: pymc_probnum\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    assert sorted(listed) == sorted(pmp.__all__)
