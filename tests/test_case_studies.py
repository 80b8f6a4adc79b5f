"""The stored notebooks are always inspected. `pytest -m notebooks` also runs every case study."""

import json
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

FOLDER = Path(__file__).parents[1] / "case_studies"
each_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem
)


@pytest.fixture
def reduced(monkeypatch):
    monkeypatch.setenv("PYMC_PROBNUM_QUICK", "1")


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def count_pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@each_notebook
def test_a_stored_notebook_asks_shows_and_answers(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    cells = notebook["cells"]
    assert re.match(r"# .*\?$", cells[0]["source"][0])
    assert cells[-1]["source"][0] == "## Answer\n"
    counts = [cell["execution_count"] for cell in cells if cell["cell_type"] == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert count_pictures(notebook) > 0
    for output in outputs(notebook):
        assert output["output_type"] != "error" and output.get("name") != "stderr"
        assert not any("widget" in kind for kind in output.get("data", {}))
    assert path.stat().st_size < 600_000


@pytest.mark.notebooks
@each_notebook
def test_a_notebook_runs_and_redraws_its_pictures(path, reduced):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    stored = count_pictures(notebook)
    nbclient.execute(notebook, cwd=FOLDER, timeout=600)
    assert count_pictures(notebook) == stored


@pytest.mark.notebooks
def test_the_quickstart_misses_the_truth_and_then_holds_it(tmp_path, reduced):
    command = [sys.executable, FOLDER / "quickstart.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
    assert re.findall(r"^(Not reliable|Reliable)\.", run.stdout, re.M) == [
        "Not reliable",
        "Reliable",
        "Reliable",
    ]
    rows = re.findall(r"^ +c +3\.0 +\S+ +\S+ +(\S+) +(\S+)", run.stdout, re.M)
    assert [float(low) < 3 < float(high) for low, high in rows] == [False, True, True]
    assert plt.imread(tmp_path / "quickstart.png").std() > 0
