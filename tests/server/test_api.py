import json
import socket

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from schemathesis.checks import not_a_server_error

import deixis
from deixis.core.errors import CheckpointError
from deixis.predict.model import Model
from deixis.server import schemas
from tests import tiny
from tests.server.serving import encode_image, start_server


@pytest.fixture(scope="module")
def mdetr():
    with start_server("mdetr-clevr") as client:
        yield client


@pytest.fixture(scope="module")
def grounding():
    with start_server("grounding-dino") as client:
        yield client


def to_response_json(result):
    return json.loads(json.dumps(result.to_dict() | {"image": "photo.png"}))


def test_responses_match_python_api(mdetr):
    model, photo, text = mdetr.server.model, tiny.photo(), "a cat on a red mat"
    cases = [
        ("detect", {"labels": "cat, mat", "size": 64}, model.detect(photo, "cat, mat", size=64)),
        ("detect", {"labels": "cat", "nms": 0.5}, model.detect(photo, "cat", nms=0.5)),
        ("ground", {"caption": text}, model.ground(photo, text)),
        ("ground", {"caption": text, "phrases": "mat"}, model.ground(photo, text, ["mat"])),
        ("refer", {"text": text, "threshold": 0}, model.refer(photo, text, 0)),
        ("ask", {"question": text}, model.ask(photo, text)),
    ]
    for task, fields, expected in cases:
        response = mdetr.post_task(task, **fields).json()
        assert response == to_response_json(expected)
        assert schemas.DetectionsResponse.model_validate(response, extra="allow").detections


@pytest.mark.parametrize("fields", [{}, {"masks": False}, {"panoptic": True}, {"labels": ""}])
def test_masks_and_segments(fields):
    with start_server("detr-dc5-panoptic") as client:
        options = {name: value for name, value in fields.items() if name != "labels"}
        expected = client.server.model.detect(tiny.photo(), None, 0, **options)
        response = client.post_task("detect", threshold=0, **fields).json()
    assert response == to_response_json(expected)
    assert schemas.DetectionsResponse.model_validate(response, extra="forbid").detections


@pytest.mark.parametrize(
    ("field", "meant"),
    [
        ("cat . dog .", ["cat", "dog"]),
        ("\ufeffcat\r\ndog\r\n", ["cat", "dog"]),
        (["red, old car", "St. Bernard"], ["red, old car", "St. Bernard"]),
        ('["red, old car", "Café"]', ["red, old car", "Café"]),
        ('{"猫": "cat", "car": ["van", "bus"]}', {"猫": "cat", "car": ["van", "bus"]}),
        ("[red], <b>x</b>, ../x", ["[red]", "<b>x</b>", "../x"]),
    ],
)
def test_label_field_formats(grounding, field, meant):
    expected = grounding.server.model.detect(tiny.photo(), meant, 0)
    assert grounding.post_task("detect", labels=field, threshold=0).json() == to_response_json(
        expected
    )


def test_a_threshold_for_each_label(grounding):
    expected = grounding.server.model.detect(tiny.photo(), "cat, dog", {"cat": 1, "dog": 0})
    response = grounding.post_task("detect", labels="cat, dog", threshold='{"cat": 1, "dog": 0}')
    assert response.json() == to_response_json(expected)
    assert "cat" not in expected.labels


@pytest.mark.parametrize(
    ("task", "fields", "cause"),
    [
        ("detect", {}, "needs labels"),
        ("detect", {"label": "cat"}, "label: Extra inputs"),
        ("detect", {"labels": '["cat", 3]'}, "Labels in JSON"),
        ("detect", {"labels": "['cat']"}, "Labels in JSON"),
        ("detect", {"labels": ["cat", "", "dog"]}, "Label 2 is empty"),
        ("detect", {"labels": "a," * 2001}, "limit of 2,000"),
        ("detect", {"labels": ("a" * 99 + ",") * 600}, "50,000 characters"),
        ("detect", {"labels": "a" * 2_000_000}, "Cannot read the form"),
        ("detect", {"labels": "cat", "threshold": "nan"}, "from 0 to 1"),
        ("detect", {"labels": "cat", "threshold": "high"}, "A threshold is like"),
        ("detect", {"labels": "cat", "size": 4000}, "limit of 1,600"),
        ("detect", {"labels": "cat", "size": 0}, "short side"),
        ("detect", {"labels": "cat", "content": b"text"}, "Cannot read the image"),
        ("detect", {"labels": "cat", "content": encode_image()[:900]}, "truncated"),
        ("ground", {"caption": "a " * 300}, "too long"),
        ("refer", {"text": " "}, "is empty"),
        ("ask", {"question": "why?"}, "mdetr-gqa-r101"),
    ],
)
def test_invalid_input_is_rejected_with_cause(grounding, task, fields, cause):
    response = grounding.post_task(task, **fields)
    assert response.status_code == 422
    assert cause in response.json()["detail"]


def test_fields_are_never_paths_or_urls(grounding, tmp_path):
    photo, labels, thresholds = tmp_path / "a.png", tmp_path / "a.txt", tmp_path / "a.json"
    photo.write_bytes(encode_image())
    labels.write_text("secret")
    thresholds.write_text('{"cat": 0.1}')
    with socket.create_server(("127.0.0.1", 0)) as mock:
        for text in (str(photo), f"http://127.0.0.1:{mock.getsockname()[1]}/a.png"):
            response = grounding.post("/v1/detect", files={"image": (None, text)})
            assert (response.status_code, "file itself" in response.text) == (422, True)
            assert grounding.post_task("detect", text.encode(), labels="cat").status_code == 422
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()
    found = grounding.post_task("detect", labels=str(labels), threshold=0).json()["detections"]
    assert {x["label"] for x in found} == {str(labels)}
    assert grounding.post_task("detect", labels="cat", threshold=str(thresholds)).status_code == 422
    assert grounding.post_task("detect", labels="cat", model=str(tmp_path)).status_code == 422


def test_answer_vocabulary_is_fetched_only_at_startup(monkeypatch, caplog):
    calls = []

    def fail(architecture):
        calls.append(architecture)
        raise CheckpointError("There is no network.")

    monkeypatch.setattr("deixis.predict.model.fetch_gqa_answers", fail)
    plain = tiny.model("detr")
    with start_server(Model(tiny.checkpoint("mdetr-gqa"), plain.device, "float32")) as client:
        assert "ask" not in client.get("/v1/model").json()["tasks"]
        assert client.post_task("ask", question="what?").status_code == 422
    assert len(calls) == 1
    assert "There is no network" in caplog.text


def test_export_with_embedded_labels_is_served(tmp_path):
    pytest.importorskip("onnxruntime")
    folder = deixis.export(tiny.model("mdetr-clevr"), tmp_path, ["cat"], size=(64, 48)).folder
    with start_server(deixis.load(folder)) as client:
        about, expected = client.get("/v1/model").json(), client.server.model.detect(tiny.photo())
        assert (about["tasks"], about["classes"]) == (["detect"], ["cat"])
        assert client.post_task("detect").json() == to_response_json(expected)


def test_preview_applies_exif_orientation(grounding):
    exif = Image.Exif()
    exif[0x0112] = 6
    preview = grounding.post_task("preview", encode_image(format="TIFF", exif=exif))
    assert preview.headers["content-type"] == "image/jpeg"
    response = grounding.post_task("detect", preview.content, labels="cat").json()
    assert (response["width"], response["height"]) == (100, 150)


def test_openapi_lists_only_supported_tasks(grounding):
    paths = grounding.get("/openapi.json").json()["paths"]
    assert {"/v1/detect", "/v1/ground", "/v1/refer", "/health", "/metrics"} < set(paths)
    assert "/v1/ask" not in paths


def test_metrics_count_by_route_and_status():
    with start_server("detr") as client:
        client.post_task("detect")
        client.post_task("detect", labels="unicorn")
        client.get("/anything")
        lines = client.get("/metrics").text.splitlines()
    assert 'deixis_requests_total{route="/v1/detect",status="200"} 1.0' in lines
    assert 'deixis_requests_total{route="/v1/detect",status="422"} 1.0' in lines
    assert 'deixis_requests_total{route="other",status="404"} 1.0' in lines
    assert 'deixis_request_seconds_count{route="/v1/detect"} 2.0' in lines
    assert "deixis_waiting 0.0" in lines


@pytest.mark.parametrize("task", ["detect", "ground", "refer", "ask", "preview"])
def test_schemathesis_finds_no_server_error(mdetr, task):
    operation = schemathesis.openapi.from_dict(mdetr.get("/openapi.json").json())[f"/v1/{task}"]
    modes = [operation["POST"].as_strategy(generation_mode=x) for x in schemathesis.GenerationMode]
    statuses = set()

    @settings(max_examples=20, suppress_health_check=list(HealthCheck))
    @given(st.one_of(modes), st.booleans())
    def check(case, with_photo):
        if with_photo and isinstance(case.body, dict):  # random bytes never reach the model
            case.body["image"] = encode_image()
            if isinstance(case.body.get("size"), int) and case.body["size"] > 200:
                case.body["size"] += 1600  # refused, where it would only be slow
        response = case.call(base_url=mdetr.server.url, proxies={"http": ""})
        statuses.add(response.status_code)
        case.validate_response(response, checks=[not_a_server_error])

    check()
    assert 422 in statuses


@given(st.sampled_from(["PNG", "JPEG", "TIFF", "GIF", "WEBP", "BMP"]), st.data())
def test_corrupt_images_cause_no_server_error(grounding, format, data):
    content = bytearray(encode_image(tiny.photo(24, 16), format))
    for place in data.draw(st.lists(st.integers(0, min(200, len(content) - 1)), max_size=4)):
        content[place] = data.draw(st.integers(0, 255))
    assert grounding.post_task("detect", bytes(content), labels="cat").status_code in (
        200,
        413,
        422,
    )
