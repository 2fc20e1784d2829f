import socket
import sys

import pytest

from deixis import DeixisError
from deixis.server import lifecycle
from tests.server.serving import start_server


@pytest.fixture(scope="module")
def client():
    with start_server("detr") as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "LOCALHOST"}, 200),
        ({"Host": "elsewhere.invalid"}, 403),
        ({"Host": "localhost.elsewhere.invalid"}, 403),
        ({"Host": "127.0.0.1@elsewhere.invalid"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_with_no_token_the_host_and_the_origin_are_checked(client, headers, status):
    assert client.post_task("detect", headers=headers).status_code == status
    assert client.get("/", headers=headers).status_code == status


def test_api_and_metrics_require_token():
    right = {"Authorization": "Bearer s3cret", "Host": "detector.invalid"}
    with start_server("detr", token="s3cret") as client:
        for wrong in (b"", b"Bearer", b"Bearer s3cre", b"Basic s3cret", b"Bearer \xff"):
            assert client.post_task("detect", headers={"Authorization": wrong}).status_code == 401
        for path in ("/metrics", "/v1/model"):
            assert client.get(path).status_code == 401
            assert client.get(path, headers=right).status_code == 200
        assert client.post_task("detect", headers=right).status_code == 200
        assert client.get("/health").status_code == client.get("/").status_code == 200
        assert "HTTPBearer" in client.get("/openapi.json").json()["components"]["securitySchemes"]


@pytest.mark.parametrize(
    ("host", "token", "cause"),
    [
        ("0.0.0.0", None, "needs a token"),
        ("", None, "needs a token"),
        ("::", None, "needs a token"),
        ("detector.invalid", None, "needs a token"),
        ("0.0.0.0", "", "ASCII"),
    ],
)
def test_other_addresses_need_a_token(monkeypatch, host, token, cause):
    monkeypatch.setattr(lifecycle, "_create_listener", lambda *_: pytest.fail("it must not listen"))
    with pytest.raises(DeixisError, match=cause):
        lifecycle.serve(host=host, token=token)


def test_port_in_use_raises_before_model_load(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = cli("serve", "-m", "no-such-model", "--port", port)
    assert result.code == 1
    assert f"port {port}: Address already in use" in result.err


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = cli("serve", "--port", 0)
    assert (result.code, "pip install 'deixis[serve]'" in result.err) == (1, True)
