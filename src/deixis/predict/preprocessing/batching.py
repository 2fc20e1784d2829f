"""A stream of images as batches. Nothing is padded, so a batch has one resized size."""

import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from deixis.core.errors import DeixisError, ImageError
from deixis.media.images import ImageLike, read_image
from deixis.predict.preprocessing.images import PreprocessedImage, Size, preprocess_image

type OnError = Literal["raise", "skip"] | Callable[[ImageError], object]
type Begin[Result] = Callable[[list[PreprocessedImage]], Callable[[], Sequence[Result]]]

_LOOKAHEAD_BATCHES = 6  # among this many batches' worth of images, those of one size are grouped
_PREFETCH_BATCHES = 2
_MAX_READERS = 12


def resolve_error_handler(on_error: OnError) -> Callable[[ImageError], object]:
    def raise_error(error: ImageError) -> None:
        raise error

    if callable(on_error):
        return on_error
    if on_error not in ("raise", "skip"):
        raise DeixisError(f'on_error must be "raise", "skip" or a function, got {on_error!r}.')
    return raise_error if on_error == "raise" else logging.getLogger("deixis").warning


def run_in_batches[Result](
    begin: Begin[Result],
    images: Iterable[ImageLike],
    size: Size,
    batch_size: int,
    on_error: Callable[[ImageError], object],
    prefetch: bool = False,
) -> Iterator[Result]:
    """Each image, in order, gives a result or a call of `on_error`.

    `begin` starts on a batch, and returns a function that waits for its results. With batches, or
    with `prefetch`, threads read ahead and batches overlap. Otherwise no image is read before the
    previous one has its result. `images` is advanced on the calling thread.
    """
    if batch_size > 1 or prefetch:
        yield from _run_pipelined(begin, images, size, batch_size, on_error)
        return
    for image in images:
        try:
            preprocessed = preprocess_image(image, size)
        except ImageError as error:
            on_error(error)
        else:
            yield from begin([preprocessed])()


@dataclass
class _Slot:
    """One image's entry in the queue."""

    preprocessed: Future[PreprocessedImage]
    is_started: bool = False
    result: Any = None


def _run_pipelined[Result](
    begin: Begin[Result],
    images: Iterable[ImageLike],
    size: Size,
    batch_size: int,
    on_error: Callable[[ImageError], object],
) -> Iterator[Result]:
    readers = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_READERS), "deixis-reader")
    incoming = map(_Slot, _read_ahead(readers, images, size))
    lookahead_count, length = (
        _LOOKAHEAD_BATCHES * batch_size,
        (_LOOKAHEAD_BATCHES + _PREFETCH_BATCHES) * batch_size,
    )
    queue: deque[_Slot] = deque()
    running: list[_Slot] = []
    finish: Callable[[], Sequence[Result]] = list
    try:
        while True:
            queue.extend(islice(incoming, length - len(queue)))
            if not queue:
                return
            batch = _select_next_batch(islice(queue, lookahead_count), batch_size)
            finish_next = begin([slot.preprocessed.result() for slot in batch]) if batch else list
            for slot, result in zip(running, finish(), strict=True):
                slot.result = result
            running, finish = batch, finish_next
            while queue and (queue[0].result is not None or queue[0].preprocessed.exception()):
                first = queue.popleft()
                try:
                    first.preprocessed.result()
                except ImageError as error:
                    on_error(error)
                except _SourceError as wrapper:
                    raise wrapper.args[0] from wrapper.args[0].__cause__
                else:
                    yield first.result
    finally:
        readers.shutdown(cancel_futures=True)


def _select_next_batch(slots: Iterable[_Slot], batch_size: int) -> list[_Slot]:
    """The oldest waiting image and others of its size. Independent of thread timing."""
    waiting = [x for x in slots if not x.is_started and x.preprocessed.exception() is None]
    sizes = [slot.preprocessed.result().resized.size for slot in waiting]
    batch = [slot for slot, size in zip(waiting, sizes, strict=True) if size == sizes[0]][
        :batch_size
    ]
    if (
        0 < len(batch) < batch_size
    ):  # a power of two, since each length needs a CUDA graph of its own
        del batch[1 << len(batch).bit_length() - 1 :]
    for slot in batch:
        slot.is_started = True
    return batch


def _read_ahead(
    readers: ThreadPoolExecutor, images: Iterable[ImageLike], size: Size
) -> Iterator[Future[PreprocessedImage]]:
    def submit_error(error: Exception) -> Future[PreprocessedImage]:
        def raise_error() -> PreprocessedImage:
            raise error

        return readers.submit(raise_error)

    try:
        for image in images:
            try:
                if not isinstance(image, str | os.PathLike | bytes):
                    # The caller may fill the same buffer with the next frame.
                    decoded = read_image(image)
                    image = decoded.copy() if decoded is image else decoded
            except ImageError as error:
                yield submit_error(error)
            else:
                yield readers.submit(preprocess_image, image, size)
    except Exception as error:  # the results before an error are still yielded
        yield submit_error(_SourceError(error))


class _SourceError(Exception):
    """Carries what the caller's iterator raised, which is never an image to skip."""
