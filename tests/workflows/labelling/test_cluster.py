"""The scheduler, on an in-process replacement for Ray."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest

import deixis
from deixis.workflows.labelling.cluster import MAX_ATTEMPTS, describe_worker_error, run_blocks
from deixis.workflows.labelling.ray_session import LOCAL_ADDRESS, connect_ray
from deixis.workflows.labelling.records import JournalEntry, Task

FAKE_RAY = SimpleNamespace(
    wait=lambda futures: (futures[:1], futures[1:]),
    get=lambda future: future(),
    kill=lambda actor: None,
    is_initialized=lambda: True,
    exceptions=SimpleNamespace(RayError=MemoryError),
)


def run_fake_workers(blocks, iter_entries, start=list):
    def start_actor():
        state = SimpleNamespace()

        def label_block(tasks):
            if tasks is not None:
                state.entries = (entry for task in tasks for entry in iter_entries(task))
            return [next(state.entries)]

        method = SimpleNamespace(remote=lambda tasks: lambda: label_block(tasks))
        return SimpleNamespace(label_block=method), lambda: start()

    return list(run_blocks(FAKE_RAY, iter(blocks), start_actor, 2))


def test_fatal_file_is_reported_after_bounded_retries():
    attempts = Counter()

    def iter_entries(task):
        attempts[task.source_id] += 1
        if task.source_id == 1:
            raise MemoryError("out of memory")
        yield JournalEntry(task.source_id, 1, labels="{}")

    tasks = [Task(index, f"{index}.jpg", 0) for index in range(6)]
    entries = sorted(run_fake_workers([tasks[:4], tasks[4:]], iter_entries))
    assert [entry.source_id for entry in entries] == list(range(6))
    assert [entry.error for entry in entries if entry.error] == [
        "Cannot label 1.jpg: it stopped 3 Ray workers. MemoryError: out of memory"
    ]
    assert attempts[1] == MAX_ATTEMPTS + 1  # once in its block


def test_video_resumes_at_next_frame_on_another_worker():
    def iter_entries(task):
        for frame in range(task.start_frame, 5):
            if (frame, task.start_frame) == (3, 0):
                raise MemoryError
            yield JournalEntry(0, 0.5, frame)
        yield JournalEntry(0, 1)

    entries = run_fake_workers([[Task(0, "a.mp4", 0)]], iter_entries)
    assert [entry.frame for entry in entries] == [0, 1, 2, 3, 4, -1]


def test_workers_that_never_start_stop_the_job():
    def fail_start():
        raise MemoryError("model too large")

    with pytest.raises(deixis.DeixisError, match=r"Cannot start a Ray worker.*model too large"):
        run_fake_workers([[Task(0, "a.jpg", 0)]], None, fail_start)


def test_worker_error_omits_ray_traceback():
    exceptions = pytest.importorskip("ray.exceptions")
    trace = "MemoryError: no room\nTo change retry attempts, configure Ray."
    error = exceptions.RayTaskError("work", trace, MemoryError("no room"), "worker", 1, "127.0.0.1")
    assert describe_worker_error(error.as_instanceof_cause()) == "MemoryError: no room"


def test_local_session_disables_probes_before_init_and_restores_them(monkeypatch):
    ray = pytest.importorskip("ray")
    from ray._private import node, ray_constants

    original, environment, calls = node.Node.start_api_server, dict(os.environ), []

    def record_init(address, **options):
        assert node.Node.start_api_server is not original and not ray_constants.ENABLE_RAY_CLUSTER
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        calls.append(options["resources"])

    monkeypatch.setattr(ray, "init", record_init)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with connect_ray(LOCAL_ADDRESS):
        pass
    assert node.Node.start_api_server is original and dict(os.environ) == environment
    monkeypatch.delattr(node.Node, "start_api_server")
    with (
        pytest.raises(deixis.DeixisError, match="cannot be restricted"),
        connect_ray(LOCAL_ADDRESS),
    ):
        pass
    assert calls == [{"TPU": 0}]
