"""The same job on Ray actors. They run the model; the journal stays with the command."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import torch
from PIL import Image

from deixis.core.errors import DeixisError
from deixis.core.process import configure_process
from deixis.media.video import is_video
from deixis.predict.loading import load_detector
from deixis.predict.options import DetectOptions
from deixis.workflows.labelling.labeller import Labeller
from deixis.workflows.labelling.records import JournalEntry, Task

MAX_ATTEMPTS = 3  # for one file alone, and for starting a worker
_MAX_BLOCK_SIZE = 32  # images sent to a worker, and entries returned, at a time
_CPUS_PER_WORKER = 4


class Worker:
    """The actor. Its methods return a DeixisError, which Ray would wrap in a traceback."""

    def start(
        self,
        load_arguments: dict[str, Any],
        options: DetectOptions,
        settings: dict[str, Any],
        cpu_count: float,
        max_pixels: int | None,
    ) -> list[JournalEntry] | DeixisError:
        configure_process()
        Image.MAX_IMAGE_PIXELS = max_pixels
        torch.set_num_threads(max(1, int(cpu_count)))
        try:
            self._labeller = Labeller(load_detector(**load_arguments), options, settings["stride"])
            if self._labeller.get_settings() != settings:
                raise DeixisError(f"its {load_arguments['model']} differs from this machine's.")
        except DeixisError as error:
            return DeixisError(f"On a Ray worker: {error}")
        return []

    def label_block(self, tasks: list[Task] | None) -> list[JournalEntry]:
        """Return the next entries of `tasks`, or of the previous block if it is None."""
        if tasks is not None:
            self._entries = self._labeller.label_files(tasks)
        return list(islice(self._entries, _MAX_BLOCK_SIZE))


@dataclass
class _Call:
    actor: Any
    tasks: dict[int, Task]  # the unfinished files of its block; empty while the actor starts


def label_on_cluster(
    ray: Any,
    tasks: Iterator[Task],
    task_count: int,
    load_arguments: dict[str, Any],
    labeller: Labeller,
    worker_count: int | None,
) -> Iterator[JournalEntry]:
    """`load_arguments` are those of `load`."""
    worker_count, cpu_count, gpu_count = _plan_workers(ray, load_arguments["device"], worker_count)
    load_arguments = load_arguments | {"device": "cuda" if gpu_count else "cpu"}
    actor_class = ray.remote(num_cpus=cpu_count, num_gpus=gpu_count)(Worker)
    arguments = (labeller.options, labeller.get_settings(), cpu_count, Image.MAX_IMAGE_PIXELS)

    def start_actor() -> tuple[Any, Any]:
        actor = actor_class.remote()
        return actor, actor.start.remote(load_arguments, *arguments)

    blocks = _iter_blocks(tasks, min(_MAX_BLOCK_SIZE, max(1, task_count // (4 * worker_count))))
    return run_blocks(ray, blocks, start_actor, min(worker_count, task_count))


def run_blocks(
    ray: Any,
    blocks: Iterator[list[Task]],
    start_actor: Callable[[], tuple[Any, Any]],
    worker_count: int,
) -> Iterator[JournalEntry]:
    """A worker that fails is replaced, and each unfinished file of its block is retried alone."""
    calls: dict[Any, _Call] = {}
    retries: deque[Task] = deque()
    failure_counts, start_failure_count = Counter[int](), 0

    def add_worker() -> None:
        actor, future = start_actor()
        calls[future] = _Call(actor, {})

    try:
        for _ in range(worker_count):
            add_worker()
        is_exhausted = False
        # A worker that still waits for resources is not needed once all blocks are done.
        while retries or not is_exhausted or any(call.tasks for call in calls.values()):
            (future,), _ = ray.wait(list(calls))
            call = calls.pop(future)
            try:
                entries = ray.get(future)
            except ray.exceptions.RayError as error:
                ray.kill(call.actor)
                cause = describe_worker_error(error)
                start_failure_count += not call.tasks
                if start_failure_count >= MAX_ATTEMPTS * worker_count:
                    raise DeixisError(f"Cannot start a Ray worker: {cause}") from error
                add_worker()
                for task in call.tasks.values():
                    failure_counts[task.source_id] += len(call.tasks) == 1
                    if failure_counts[task.source_id] < MAX_ATTEMPTS:
                        retries.append(task)
                    else:
                        message = f"{task.path}: it stopped {MAX_ATTEMPTS} Ray workers. {cause}"
                        yield JournalEntry(task.source_id, 1, error=f"Cannot label {message}")
                continue
            if isinstance(entries, DeixisError):
                raise entries
            start_failure_count *= bool(call.tasks)  # only consecutive failures count
            _remove_finished_tasks(call.tasks, entries)
            block = None
            if not call.tasks:
                block = [retries.popleft()] if retries else next(blocks, [])
                call.tasks = {task.source_id: task for task in block}
            if call.tasks:
                calls[call.actor.label_block.remote(block)] = call
            else:
                is_exhausted = True
                ray.kill(call.actor)
            yield from entries
    finally:
        for call in calls.values() if ray.is_initialized() else ():
            ray.kill(call.actor)


def describe_worker_error(error: Exception) -> str:
    """Ray's own text is a traceback, or several paragraphs of advice about Ray."""
    cause = getattr(error, "cause", None) or error
    return f"{type(cause).__name__}: {str(cause).strip().partition('\n')[0]}"


def _remove_finished_tasks(tasks: dict[int, Task], entries: list[JournalEntry]) -> None:
    for entry in entries:
        if entry.progress == 1:
            del tasks[entry.source_id]
        else:
            tasks[entry.source_id] = tasks[entry.source_id]._replace(start_frame=entry.frame + 1)


def _plan_workers(ray: Any, device: str, worker_count: int | None) -> tuple[int, float, float]:
    """The number of workers, and the CPUs and GPUs of each."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if uses_gpus := device != "cpu" and any(node.get("GPU") for node in nodes):
        nodes = [node for node in nodes if node.get("GPU")]
    elif device not in ("auto", "cpu"):
        raise DeixisError(f"The Ray cluster has no {device} device.")
    cpu_counts = [node["CPU"] for node in nodes if node.get("CPU")] or [_CPUS_PER_WORKER]
    gpu_count = sum(node["GPU"] for node in nodes) if uses_gpus else 0
    default_count = gpu_count or sum(max(1, x // _CPUS_PER_WORKER) for x in cpu_counts)
    worker_count = worker_count or int(default_count)
    workers_per_node = -(-worker_count // len(cpu_counts))
    workers_per_gpu = -(-worker_count // gpu_count) if gpu_count else 0
    cpus_per_worker = min(cpu_counts) / workers_per_node
    return (
        worker_count,
        int(cpus_per_worker) or int(100 * cpus_per_worker) / 100,
        workers_per_gpu and int(100 / workers_per_gpu) / 100,
    )


def _iter_blocks(tasks: Iterator[Task], block_size: int) -> Iterator[list[Task]]:
    """Each video alone, and images in groups of `block_size`."""
    for are_videos, group in groupby(tasks, lambda task: is_video(task.path)):
        while block := list(islice(group, 1 if are_videos else block_size)):
            yield block
