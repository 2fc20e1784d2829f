import errno
import json
import re
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest

import deixis
from deixis.workflows.evaluation.report.charts import create_confusion_matrix
from tests.workflows.evaluation.fakes import A, B, C, create_perfect_lines, write_coco, write_lines

MARKUP_LABELS = ["<b>x</b>", "[red]y", "=1+1\x1b[2J", "Café 猫"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.texts = Counter(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags[tag] += 1
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def command(tmp_path):
    """One confusion, in a dataset whose names look like markup."""
    name = "a&b.png"
    ground_truth = {name: list(zip(MARKUP_LABELS, [A, B, C, [0, 100, 30, 130]], strict=True))}
    file = write_coco(tmp_path / "data", ground_truth, dict(enumerate(MARKUP_LABELS, 1)))
    lines = create_perfect_lines({name: [*ground_truth[name][1:], (MARKUP_LABELS[1], A)]})
    return "evaluate", file, "--predictions", write_lines(tmp_path / "found.jsonl", lines)


def test_table_escapes_labels(cli, command):
    run = cli(*command)
    assert all(label in run.out for label in ["<b>x</b>", "[red]y", "=1+1\\x1b[2J", "Café 猫"])
    assert "\x1b" not in run.out
    assert "AP 75.00" in " ".join(run.out.split())


def test_output_directory_contains_self_contained_report(cli, command, tmp_path):
    run = cli(*command, "-o", tmp_path / "out", "--json")
    assert json.loads((tmp_path / "out/metrics.json").read_bytes()) == json.loads(run.out)
    thresholds = json.loads((tmp_path / "out/thresholds.json").read_bytes())
    assert thresholds == dict.fromkeys(MARKUP_LABELS, 0.89)
    page = Page((tmp_path / "out/report.html").read_text(encoding="utf-8"))
    assert {*MARKUP_LABELS, "a&b.png", "1 missed, 1 false, 3 correct"} <= set(page.texts)
    assert (page.tags["img"], page.tags["svg"], page.tags["script"]) == (4, 7, 0)
    assert all(source.startswith(("data:image/jpeg", "#")) for source in page.sources)


def test_report_names_unreadable_image(cli, command, tmp_path):
    (tmp_path / "data/a&b.png").unlink()
    assert cli(*command, "-o", tmp_path / "out").code == 0
    html = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "--images" in html and tmp_path.name not in html


def test_unrelated_files_are_never_overwritten(cli, command, tmp_path):
    out = tmp_path / "out"
    assert cli(*command, "-o", out).code == 0
    assert "add --overwrite" in cli(*command, "-o", out).err
    assert cli(*command, "-o", out, "--overwrite").code == 0
    (out / "notes.txt").write_text("mine")
    assert "is not empty" in cli(*command, "-o", out, "--overwrite").err
    assert "not a writable directory" in cli(*command, "-o", out / "notes.txt/deeper").err
    assert (out / "notes.txt").read_text() == "mine"


def test_overwrite_preserves_input_predictions(cli, command, tmp_path):
    cli(*command, "-o", tmp_path / "out")
    file = write_lines(tmp_path / "out/predictions.json", create_perfect_lines({"a&b.png": []}))
    before = file.read_bytes()
    deixis.evaluate(command[1], predictions=file, output=file.parent, overwrite=True)
    assert file.read_bytes() == before
    assert not file.with_name("thresholds.json").exists()


def test_alias_requires_class_and_name(cli, command):
    assert "CLASS=NAME" in cli(*command, "--alias", "cat").err


def test_large_confusion_matrix_keeps_most_confused_and_worst_classes():
    counts = Counter({(f"class {n}", f"class {n}"): 5 for n in range(1000)})
    counts["class 998", "class 999"] = 3
    matrix = create_confusion_matrix(counts, required=["class 700"])
    assert len(matrix.rows) == 16
    assert {"class 998", "class 999", "class 700"} <= set(matrix.labels)


def test_report_sorts_classes_by_ap_and_links_their_errors(tmp_path):
    dataset = write_coco(tmp_path / "my data", {"a.png": [("cat", A), ("dog", B), ("unused", C)]})
    lines = create_perfect_lines({"a.png": [("cat", A), ("dog", [60, 60, 100, 85]), ("cat", C)]})
    (tmp_path / "my data/annotations.json").write_text(
        dataset.read_text().replace('"category_id": 9', '"category_id": 7')
    )
    file = write_lines(tmp_path / "my data/lines.jsonl", lines)
    result = deixis.evaluate(dataset, predictions=file, output=tmp_path / "out")
    errors = result.scores.errors
    summaries = {n: {k: x.examples[0].summary for k, x in errors[n].items()} for n in errors}
    assert summaries == {
        "Traffic_Light": {"missed": "box: cat 0.90"},
        "cat": {"false": "score 0.90, on Traffic_Light"},
        "dog": {"loose": "IoU 0.62"},
    }
    html = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    links = re.findall(r'<a href="#(class-\d+)">(\w+)', html)
    assert [name for _, name in links] == ["Traffic_Light", "dog", "cat"]
    for anchor, name in links:
        assert re.search(rf'id="{anchor}">\s*<h3>{name} ', html)
    assert html.count('<rect class="predicted"') == 3
    assert tmp_path.name not in html


def test_failed_write_leaves_earlier_output_intact(command, tmp_path, monkeypatch):
    result = deixis.evaluate(command[1], predictions=command[3])
    write_text = Path.write_text

    def fail_on_report(path, *arguments, **keywords):
        if path.name == "report.html":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_text(path, *arguments, **keywords)

    result.save(tmp_path / "old")
    before = {path: path.read_bytes() for path in (tmp_path / "old").iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", fail_on_report)
        for name in ("old", "new"):
            with pytest.raises(deixis.DeixisError, match="No space left"):
                result.save(tmp_path / name, overwrite=True)
    assert {path: path.read_bytes() for path in (tmp_path / "old").iterdir()} == before
    assert not (tmp_path / "new").exists()
