import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from deixis import DeixisError
from tests import tiny
from tests.browser import visit

FORMAT_1 = Path(__file__).with_name("format-1.npz")
LABEL = "</script><b>x</b> $data"


@pytest.mark.parametrize("name", ["detr", "dino", "mdetr-clevr", "grounding-dino"])
def test_report_last_layer_equals_detect(browser, tmp_path, name):
    model = tiny.model(name)
    labels = None if model.classes else [LABEL]
    detections = model.detect(tiny.photo(), labels, 0)
    report, _ = model.explain(tiny.photo(), labels, 0).save(tmp_path)
    with visit(browser, report.as_uri(), viewport={"width": 360, "height": 700}) as page:
        for row in (0, 2):
            page.locator("#traces label").nth(row).click()
            expect(page.locator("#traces bdi").nth(row)).to_have_text(detections.labels[row])
            score, *box = page.locator("#refinement tr:last-child td").all_inner_texts()[1:]
            assert float(score) == pytest.approx(detections.scores[row], abs=5.1e-4)
            assert list(map(float, box)) == pytest.approx(detections.boxes[row], abs=0.056)
        page.locator("#layers label").first.click()
        expect(page.locator("#looking p")).to_contain_text("layer 1")
        expect(page.locator("#looking circle")).to_have_count(64 if "dino" in name else 0)
        expect(page.locator("#words")).to_have_count(0 if model.classes else 1)
        expect(page.locator("#start, #queries, #matrix, #shapes")).to_have_count(4)
        expect(page.locator("b")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_results_display_in_a_notebook(browser, tmp_path):
    model = tiny.model("mdetr-masks")
    explanation = model.explain(tiny.PHOTO, [LABEL], 0, most=1)
    detections, answer = (
        explanation.detections,
        tiny.model("mdetr-clevr").ask(tiny.photo(), "<b>x</b>"),
    )
    results = (
        explanation,
        detections,
        replace(detections, source="gone.jpg", scores=None),
        detections[:0],
        answer,
    )
    notebook = tmp_path / "notebook.html"
    cells = "".join(f"<div id=c{i}>{x._repr_html_()}</div>" for i, x in enumerate(results))
    notebook.write_text(f"<meta charset=utf-8>{cells}", "utf-8")
    with visit(browser, notebook.as_uri()) as page:
        expect(page.frame_locator("iframe").locator("#traces bdi")).to_have_text(LABEL)
        expect(page.locator("#c1 tr").nth(1)).to_contain_text(f"{LABEL}{detections.scores[0]:.2f}")
        expect(page.locator("#c2 tr")).to_have_count(len(detections) + 1)
        expect(page.locator("#c3")).to_have_text("Detections: 0 in a 600×400 image")
        expect(page.locator("b")).to_have_text([answer.text])
        assert page.evaluate("[...document.images].map(x => x.naturalWidth)") == [640] * 4
    assert (
        detections._repr_html_() != replace(detections, source=None)._repr_html_()
    )  # on its photo


def test_the_arrays_keep_the_names_and_axes_of_format_1(tmp_path):
    explanation = tiny.model("grounding-dino").explain(tiny.photo(), "cat", 0, most=1)
    with np.load(explanation.save(tmp_path)[1]) as new, np.load(FORMAT_1) as old:
        assert old["deixis_explanation_format"] == new["deixis_explanation_format"] == 1
        assert {name: old[name].shape for name in old} == {name: new[name].shape for name in old}
        assert np.array_equal(new["trace0/points"], explanation.traces[0].points)
        assert new["trace0/label"] == "cat"


def test_saving_replaces_an_explanation_and_no_other_file(tmp_path):
    explanation = tiny.model("detr").explain(tiny.photo())
    assert explanation.save(tmp_path / "a.html") == explanation.save(tmp_path / "a.html")
    (tmp_path / "page.html").write_text("mine")
    np.savez(tmp_path / "data.npz", mine=1)
    for name in ("page.html", "data.html"):
        with pytest.raises(DeixisError, match="would be overwritten"):
            explanation.save(tmp_path / name)
    with pytest.raises(DeixisError, match="Cannot write"):
        explanation.save(tmp_path / "page.html" / "folder")
    assert (tmp_path / "page.html").read_text() == "mine"
    assert len(list(tmp_path.iterdir())) == 4


def test_explain_command(cli, tmp_path):
    tiny.model("grounding-dino").save(tmp_path / "private" / "model")
    common = ("-m", tmp_path / "private" / "model", "--json")
    result = cli("explain", tiny.PHOTO, "cat, dog", *common, "-o", tmp_path / "out")
    assert result.code == 0
    assert json.loads(result.out) == json.loads(
        cli("detect", tiny.PHOTO, "-l", "cat, dog", *common).out
    )
    report = (tmp_path / "out" / "coffee.jpg.explained.html").read_text("utf-8")
    assert str(tmp_path) not in report and str(tiny.PHOTO.parent) not in report
    assert (tmp_path / "out" / "coffee.jpg.explained.npz").exists()


def test_detect_does_not_import_explanation():
    code = "import sys, deixis.predict.model; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "deixis.predict.model" in loaded
    assert "deixis.predict.explanation" not in loaded
