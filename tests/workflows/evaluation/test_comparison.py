import json

import pytest

import deixis
from tests.workflows.evaluation.fakes import A, B, C, create_perfect_lines, write_coco, write_lines


@pytest.fixture
def paths(tmp_path):
    """Both files miss the same cats. The second also misses half of the dogs."""
    scenes = {f"{n}.png": [("cat", A), ("dog", B), *[("unused", C)] * (n == 0)] for n in range(24)}
    first = {name: scene[index % 2 :] for index, (name, scene) in enumerate(scenes.items())}
    second = {name: x if index % 2 == 0 else [] for index, (name, x) in enumerate(first.items())}
    return (
        write_coco(tmp_path / "data", scenes),
        write_lines(tmp_path / "first.jsonl", create_perfect_lines(first)),
        write_lines(tmp_path / "<second>.jsonl", create_perfect_lines(second)),
    )


def test_paired_intervals_cancel_shared_errors(paths):
    result = deixis.evaluate(paths[0], predictions=paths[1:])
    cat, dog, rare = (estimates[1] for estimates in result.rows.values())
    assert cat.interval[0] < 0.4 < 0.6 < cat.interval[1]
    assert (cat.difference, cat.difference_interval, cat.is_significant) == (0, (0, 0), False)
    assert dog.difference == pytest.approx(-50 / 101) and dog.is_significant
    # The binomial 95% interval for 12 of 24 is 0.5 +- 0.2.
    assert dog.difference_interval == pytest.approx((-0.7, -0.3), abs=0.05)
    assert (rare.value, rare.interval, rare.is_significant) == (1, None, False)
    assert [x.value for x in result.overall] == [x["AP"] for x in result.evaluations]
    assert result.overall[1].is_significant


def test_command_prints_and_saves_comparison(paths, cli, tmp_path):
    output = tmp_path / "out"
    command = "evaluate", paths[0], "--predictions", paths[1], "--predictions", paths[2]
    assert "dog 100.00 50.50 -49.50 [-" in " ".join(cli(*command, "-o", output).out.split())
    printed = json.loads(cli(*command, "-o", output, "--overwrite", "--json").out)
    assert printed == json.loads((output / "metrics.json").read_bytes())
    assert printed["per_class"]["dog"][1]["is_significant"]
    html = (output / "report.html").read_text(encoding="utf-8")
    assert "&lt;second&gt;" in html and tmp_path.name not in html
    assert 'href="model-2/report.html"' in html and (output / "model-2/report.html").exists()
    inputs = [output / f"model-{number}/predictions.json" for number in (2, 1)]
    with pytest.raises(deixis.DeixisError, match="would replace the input"):
        deixis.evaluate(paths[0], predictions=inputs, output=output, overwrite=True)
    assert cli(*command[:4], "-o", output, "--overwrite").code == 0
    assert not (output / "model-1").exists()


def test_answers_of_two_models_are_compared():
    result = deixis.evaluate("scenes:ask?count=6", ["mdetr-scenes", "mdetr-scenes"])
    assert (result.metric, result.overall[1].difference_interval) == ("accuracy", (0, 0))
