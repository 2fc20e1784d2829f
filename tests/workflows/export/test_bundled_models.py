"""The bundled models keep their metrics when exported."""

import pytest

import deixis
from tests.workflows.export.test_onnx_export import assert_script_matches

pytest.importorskip("onnxruntime")
pytest.importorskip("openvino")

TASKS = {
    "grounding-dino-scenes": ("detect", "ground", "refer"),
    "mdetr-scenes": ("ground", "refer", "segment", "ask"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_metrics_match_in_both_runtimes(name, tmp_path):
    model = deixis.load(name, "cpu", "float32")
    result = deixis.export(model, tmp_path / "export")
    exports = [deixis.load(result, runtime=runtime) for runtime in ("onnxruntime", "openvino")]
    deixis.scenes(tmp_path / "scenes", count=1, seed=3)
    (image_path,) = (tmp_path / "scenes" / "images").iterdir()
    assert_script_matches(result.folder, model.detect(image_path), image_path)  # trained labels
    for task in TASKS[name]:
        scenes = "scenes:detect?count=4" if task == "segment" else f"scenes:{task}?count=20"
        expected = deixis.evaluate(scenes, model, task=task).figures
        for export in exports:
            metrics = deixis.evaluate(scenes, export, task=task).figures
            assert metrics == pytest.approx(expected, abs=0.005, nan_ok=True), task
