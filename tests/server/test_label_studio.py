import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import numpy as np
import pytest
from label_studio_sdk.converter.brush import decode_rle
from label_studio_sdk.label_interface import LabelInterface
from label_studio_sdk.label_interface.objects import PredictionValue

import deixis
from deixis.server.limits import Limits
from tests import tiny

SCENE = (Path(__file__).parents[2] / "examples" / "scene.jpg").read_bytes()
IMAGE_PATH = "/data/upload/1/scene.jpg"
LABELS = '<Label value="cube"/><Label value="Ball, round" predicted_values="sphere"/>'


def build_config(labels=LABELS, tag="RectangleLabels", attributes=""):
    control = f'<{tag} name="objects" toName="photo" {attributes}>{labels}</{tag}>'
    return f'<View><Image name="photo" value="$url"/>{control}</View>'


class MockHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.path == "/data/redirect":
            self.write_response(302, b"", Location=self.server.redirect_url)
        elif self.headers["Authorization"] not in ("Token legacy-key", "Bearer access-token"):
            self.write_response(401, b"")
        else:
            files = {IMAGE_PATH: SCENE, "/data/large": bytes(200_001), "/data/text": b"text"}
            self.write_response(200 if self.path in files else 404, files.get(self.path, b""))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_valid = (self.path, body) == ("/api/token/refresh/", {"refresh": "a.b.c"})
        self.write_response(200 if is_valid else 401, b'{"access": "access-token"}')

    def write_response(self, status, content, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def start_mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def start_backend(model, api_key="legacy-key"):
    with pytest.MonkeyPatch.context() as patch, start_mock() as studio:
        patch.setenv("LABEL_STUDIO_API_KEY", api_key)
        limits = Limits(body_bytes=200_000)
        with (
            deixis.Server(
                model, port=0, token="secret", limits=limits, label_studio=studio.url
            ) as server,
            httpx.Client(
                base_url=f"{server.url}/v1/label-studio/",
                auth=("anyone", "secret"),
                trust_env=False,
                timeout=120,
            ) as client,
        ):
            client.studio, client.server = studio, server
            yield client


@pytest.fixture(scope="module")
def backend():
    with start_backend("grounding-dino-scenes") as client:
        yield client


def post_tasks(client, *urls, config=None):
    tasks = [{"id": number, "data": {"url": url}} for number, url in enumerate(urls, 1)]
    body = {"tasks": tasks, "label_config": config or build_config(), "project": "1.1"}
    return client.post("predict", json=body | {"params": {"login": None, "context": None}})


def test_predictions_match_detect_and_validate_against_the_sdk(backend):
    assert backend.get("health").json() == {"status": "UP"}
    setup = backend.post("setup", json={"project": "1.1", "schema": build_config()}).json()
    results = post_tasks(backend, IMAGE_PATH, backend.studio.url + IMAGE_PATH).json()["results"]
    assert len(results) == 2 and results[0] == results[1]
    prediction = PredictionValue(**results[0])
    assert prediction.model_version == setup["model_version"]
    assert LabelInterface(build_config()).validate_prediction(results[0]) is True
    assert not LabelInterface(build_config('<Label value="x"/>')).validate_prediction(results[0])

    expected = backend.server.model.detect(SCENE, {"cube": "cube", "Ball, round": "sphere"})
    values = [region["value"] for region in prediction.result]
    assert len(expected) and [x["rectanglelabels"][0] for x in values] == list(expected.labels)
    boxes = [[x["x"], x["y"], x["x"] + x["width"], x["y"] + x["height"]] for x in values]
    assert np.allclose(np.tile(expected.image_size, 2) * boxes / 100, expected.boxes, atol=0.01)


def test_token_is_required_as_password_or_bearer(backend):
    assert backend.get("health", auth=None).status_code == 401
    assert backend.post("predict", json={}, auth=("secret", "wrong")).status_code == 401
    assert backend.get("health", auth=None, headers={"Authorization": "Basic !"}).status_code == 401
    assert backend.get("health", auth=None, headers={"Authorization": "Bearer secret"}).is_success
    assert backend.get(f"{backend.server.url}/v1/model").status_code == 401


def test_images_are_fetched_from_the_configured_server_only(backend):
    with start_mock() as other:
        address, backend.studio.redirect_url = other.url[7:], other.url + IMAGE_PATH
        backend.post("setup", json={"schema": build_config(), "hostname": other.url})
        backend.studio.paths.clear()
        prefixes = [other.url, f"//{address}", f"{backend.studio.url}@{address}"]
        paths = ["/api/users", "/data/../api/users", "/data/%2e%2e/api/users", None, 5]
        for url in [prefix + IMAGE_PATH for prefix in prefixes] + paths:
            assert post_tasks(backend, url).status_code == 422, url
        assert not backend.studio.paths
        assert "Redirects" in post_tasks(backend, "/data/redirect").json()["detail"]
        assert not other.paths


@pytest.mark.parametrize(
    ("path", "status"), [("/data/large", 413), ("/data/text", 422), ("/data/missing", 502)]
)
def test_failed_task_is_named(backend, path, status):
    response = post_tasks(backend, IMAGE_PATH, path)
    assert response.status_code == status and response.json()["detail"].startswith("Task 2: ")


@pytest.mark.parametrize("config", ["<View", "<View/>", build_config("")])
def test_unusable_config_is_rejected_at_setup(backend, config):
    response = backend.post("setup", json={"schema": config})
    assert response.status_code == 422 and "label_config" in response.json()["detail"]


def test_closed_set_model_gives_brush_masks_with_a_personal_access_token():
    model = tiny.model("detr-dc5-panoptic")
    label = model.detect(SCENE, threshold=0).labels[0]
    labels = f'<Label value="{label.upper()}"/><Label value="unknown"/>'
    config = build_config(labels, "BrushLabels", 'model_score_threshold="0"')
    with start_backend(model, "a.b.c") as client:
        (prediction,) = post_tasks(client, IMAGE_PATH, config=config).json()["results"]
        unknown = build_config('<Label value="unknown"/>')
        assert client.post("setup", json={"schema": unknown}).status_code == 422
    assert LabelInterface(config).validate_prediction(prediction) is True
    expected = model.detect(SCENE, [label], threshold=0).masks
    assert len(prediction["result"]) == len(expected)
    pixels = decode_rle(prediction["result"][0]["value"]["rle"]).reshape(*expected.shape[1:], 4)
    assert np.array_equal(pixels[..., 3] > 0, expected[0])


def test_invalid_url_is_rejected_before_the_model_loads():
    with pytest.raises(deixis.DeixisError, match="label_studio must be"):
        deixis.Server(pytest.fail, port=0, label_studio="studio")
