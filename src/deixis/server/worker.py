"""The bounded queue, and the one thread that runs the model."""

import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

_OMP_PAUSE_SOFT = 1


class QueueFullError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Job:
    """Jobs with one `batch_key` differ only in their image, so `run` can take a batch of them."""

    image: bytes
    run: Callable[[list[bytes]], Iterable[Any]]  # a result for each image, in order
    batch_key: object = None
    batch_size: int = 1
    result: Future[Any] = field(default_factory=Future)


class Worker:
    """It never waits for a batch to fill: a batch is what was queued while the model was busy."""

    def __init__(self, capacity: int, on_batch: Callable[[int], object]) -> None:
        _release_idle_threads()
        self.thread = ThreadPoolExecutor(1, "deixis-model")
        self._capacity, self._on_batch = capacity, on_batch
        self._waiting: deque[Job] = deque()
        self._lock = threading.Lock()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def submit(self, job: Job) -> None:
        with self._lock:
            if len(self._waiting) >= self._capacity:
                raise QueueFullError
            self._waiting.append(job)
        self.thread.submit(self._run_next)

    def cancel_job(self, job: Job) -> None:
        """Remove the job from the queue, unless it has started."""
        with self._lock:
            if job in self._waiting:
                self._waiting.remove(job)

    def _run_next(self) -> None:
        with self._lock:
            if not self._waiting:  # it went with an earlier batch, or was cancelled
                return
            first = self._waiting[0]
            batch = list(
                islice(
                    (x for x in self._waiting if x.batch_key == first.batch_key), first.batch_size
                )
            )
            for job in batch:
                self._waiting.remove(job)
        if batch := [job for job in batch if job.result.set_running_or_notify_cancel()]:
            self._on_batch(len(batch))
            _run_batch(batch)


def _release_idle_threads() -> None:
    """End the OpenMP threads that helped this thread to load. They come back when needed.

    With more threads than cores, even idle ones, GNU OpenMP sleeps between operations, and the
    model runs about 4% slower.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):
            ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _run_batch(batch: list[Job]) -> None:
    try:
        results = batch[0].run([job.image for job in batch])
        for job, result in zip(batch, results, strict=True):
            job.result.set_result(result)
    except Exception as error:
        if len(batch) == 1:
            batch[0].result.set_exception(error)
            return
    # One invalid image must not fail the batch, so the remaining jobs run one at a time.
    for job in batch:
        if not job.result.done():
            _run_batch([job])
