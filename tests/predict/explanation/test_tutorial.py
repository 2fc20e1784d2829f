from pathlib import Path

import nbformat
from nbclient import NotebookClient

TUTORIAL = Path(__file__).parents[3] / "examples" / "decoder.ipynb"


def test_the_tutorial_runs_and_shows_its_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook = NotebookClient(nbformat.read(TUTORIAL, 4), timeout=120).execute()
    shown = [x.get("data", {}) for cell in notebook.cells for x in cell.get("outputs", [])]
    assert sum("image/png" in output for output in shown) == 7
    table, report = (output["text/html"] for output in shown if "text/html" in output)
    assert "<table>" in table and report.startswith("<iframe")
