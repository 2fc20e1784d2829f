"""Downloads from a mock server on loopback."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

import deixis
from deixis.checkpoints import sidecar_files
from deixis.checkpoints.catalogue import CATALOGUE
from deixis.checkpoints.sources import open_checkpoint
from deixis.core.errors import CheckpointError
from tests import tiny
from tests.conformance import files


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` as the Hub does, or fails with `server.status`."""

    def do_HEAD(self):
        server = self.server
        server.requests.append(self.path)
        server.user_agents.add(self.headers["User-Agent"])
        body = server.files.get(self.path.rpartition("/")[2])
        self.send_response(server.status or (404 if body is None else 200))
        self.send_header("X-Repo-Commit", server.commit)
        if server.error_code and (server.status or body is None):
            self.send_header("X-Error-Code", server.error_code)
        body = b"" if server.status or body is None else body
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        is_truncated = self.server.truncates and len(body) > 10_000
        self.wfile.write(body[: len(body) // 2] if is_truncated else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.requests, server.user_agents = {}, [], set()
        server.status, server.error_code, server.truncates = None, "EntryNotFound", False
        server.url, server.commit = f"http://127.0.0.1:{server.server_port}", "a" * 40
        monkeypatch.setenv("DEIXIS_CACHE", str(tmp_path / "cache"))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's retry delays
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def publish_official_file(server, monkeypatch, body):
    server.files["w.pth"] = body
    digest = hashlib.sha256(body).hexdigest()[:8]
    entry = replace(CATALOGUE["detr-r50-dc5"], url=f"{server.url}/w.pth", sha256=digest)
    monkeypatch.setitem(CATALOGUE, entry.name, entry)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def list_large_files(directory):
    return [path for path in directory.rglob("*") if path.is_file() and path.stat().st_size > 2000]


@pytest.fixture(scope="module")
def hub_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repository")
    deixis.export(tiny.model("detr"), directory, format="hub")
    return read_files(directory)


@pytest.mark.parametrize("is_zip_format", [True, False])
def test_official_file_is_downloaded_and_converted_once(
    server, monkeypatch, tmp_path, is_zip_format
):
    file = io.BytesIO()
    content = {"model": files.create_state_dict("detr-r50-dc5")}
    torch.save(content, file, _use_new_zipfile_serialization=is_zip_format)
    publish_official_file(server, monkeypatch, file.getvalue())
    for _ in range(2):
        assert open_checkpoint("detr-r50-dc5").architecture.backbone.dilated
    assert server.requests == ["/w.pth"]
    assert [path.suffix for path in list_large_files(tmp_path)] == [".safetensors"]


@pytest.mark.parametrize("cause", ["truncated", "Forbidden", "checksum"])
def test_failed_download_leaves_no_files(server, monkeypatch, tmp_path, cause):
    publish_official_file(server, monkeypatch, bytes(100_000))
    server.files["w.pth"], server.truncates = b"x" * 100_000, cause == "truncated"
    server.status = 403 if cause == "Forbidden" else None
    with pytest.raises(CheckpointError, match=f"ef5.pth from {server.url}.*{cause}.*local copy"):
        open_checkpoint("detr-r50-dc5")
    assert not list((tmp_path / "cache").iterdir())


@pytest.fixture(scope="module")
def gqa_model():
    """Its tokenizer is fetched before `server` replaces the Hub."""
    return tiny.model("mdetr-gqa")


def test_invalid_answer_vocabulary_is_not_cached(gqa_model, server, monkeypatch, tmp_path):
    server.files["answers"] = b"<html>"
    monkeypatch.setattr(sidecar_files, "GQA_ANSWERS_URL", f"{server.url}/answers")
    with pytest.raises(CheckpointError, match=r"gqa_answer2id_by_type\.json"):
        gqa_model.ask(tiny.photo(), "what?")
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize("error_code", ["EntryNotFound", None], ids=["hub", "mirror"])
def test_cached_hub_model_loads_without_requests(server, hub_files, error_code):
    server.files, server.error_code = hub_files, error_code
    assert open_checkpoint("owner/model").card.size == 96
    server.requests.clear()
    assert open_checkpoint("owner/model").card.size == 96 and not server.requests


def test_missing_files_are_requested_again(server, hub_files):
    server.files = {"config.json": hub_files["config.json"]}
    with pytest.raises(CheckpointError, match=r"no model\.safetensors"):
        open_checkpoint("owner/model")
    server.files["model.safetensors"], server.commit = hub_files["model.safetensors"], "b" * 40
    assert open_checkpoint("owner/model").card.size == 800
    server.files, server.commit = hub_files, "c" * 40
    assert open_checkpoint("owner/model").card.size == 96


def test_missing_optional_file_does_not_prevent_offline_load(server, hub_files, monkeypatch):
    server.files = {name: hub_files[name] for name in ("config.json", "model.safetensors")}
    open_checkpoint("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_checkpoint("owner/model").card.classes == tiny.CLASSES
    with pytest.raises(CheckpointError, match="not cached, and HF_HUB_OFFLINE is set"):
        open_checkpoint("owner/other")


def test_sharded_hub_model_is_downloaded(server, hub_files):
    server.files = dict(hub_files)
    server.files["shard.safetensors"] = server.files.pop("model.safetensors")
    index = {"weight_map": {"any": "shard.safetensors"}}
    server.files["model.safetensors.index.json"] = json.dumps(index).encode()
    assert open_checkpoint("owner/model").tensors.keys() == tiny.checkpoint("detr").tensors.keys()


@pytest.mark.parametrize(
    ("status", "error_code", "cause"),
    [
        (429, None, "rate limit"),
        (401, "GatedRepo", "gated.*HF_TOKEN"),
        (403, "GatedRepo", "gated"),
        (401, None, "does not exist, or it is private"),
        (404, "RepoNotFound", "does not exist, or it is private"),
        (404, "RevisionNotFound", "revision"),
        (403, None, "access is denied"),
        (503, None, "server failed"),
    ],
)
def test_hub_error_names_its_cause(server, status, error_code, cause):
    server.status, server.error_code = status, error_code
    with pytest.raises(CheckpointError, match=f"owner/model: HTTP {status}, .*{cause}"):
        deixis.load("owner/model")


def test_hub_settings_are_overridden_only_during_download(server, hub_files, monkeypatch):
    settings = {
        "HF_HUB_ETAG_TIMEOUT": 1_500_000_000,
        "HF_HUB_DOWNLOAD_TIMEOUT": 1_500_000_000,
        "HF_HUB_DISABLE_TELEMETRY": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    server.files, environment = hub_files, dict(os.environ)
    huggingface_hub.close_session()  # the timeout overflows when a connection is made
    open_checkpoint("owner/model")
    assert not any("torch" in agent or "agent/" in agent for agent in server.user_agents)
    assert len(server.requests) == sum("/owner/model/" in path for path in server.requests)
    assert {name: getattr(constants, name) for name in settings} == settings
    assert os.environ == environment


@pytest.mark.parametrize(("status", "truncates"), [(403, False), (None, True)])
def test_failed_hub_download_prints_one_message(server, hub_files, tmp_path, status, truncates):
    server.files, server.status, server.truncates = hub_files, status, truncates
    server.error_code = None
    environment = os.environ | {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "deixis", "detect", tiny.PHOTO, "-m", "owner/model"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and not list_large_files(tmp_path)
    (message,) = [line for line in result.stderr.splitlines() if line and "%|" not in line]
    assert f"from {server.url}/owner/model" in message and "local copy" in message
