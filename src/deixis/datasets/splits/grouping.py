"""Groups of images that must stay in one split: duplicates, and the frames of one video."""

import hashlib
import io
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from deixis.core.errors import ImageError
from deixis.core.sample import SampleImage
from deixis.datasets.splits.names import parse_exact_split_name
from deixis.media.images import read_image
from deixis.media.provenance import VIDEO_FRAME_TAG, read_provenance_tag

Thumbnail = NDArray[np.uint8]  # [16 * 16 * 3]

_THUMBNAIL_SIZE = 16
_MAX_DUPLICATE_DIFFERENCE = 6  # of 255, in any thumbnail value; covers resizing and recompression
_HASH_BANDS, _BITS_PER_BAND, _MAX_BUCKET_SIZE = 6, 24, 16
# Roboflow appends this to the name of an image and to those of its augmented copies.
_ROBOFLOW_SUFFIX = re.compile(r"_\w{3,4}\.rf\.\w+$")
_FRAME_NAME = re.compile(r"(.*\D|)(\d{1,18})(?:-[0-9a-f]{8})?", re.DOTALL)
_VIDEO_MARKER = re.compile(r"(?<![a-z])(mp4|mov|avi|mkv|webm|m4v|frame)[-_. ]*$", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class SplitItem:
    """One image to assign to a split."""

    name: str  # relative file name
    image: SampleImage | None = None  # without it, only `name` and `video` are compared
    classes: frozenset[Hashable] = frozenset()  # empty for a background image
    split: str | None = None  # an earlier assignment, which never changes
    video: Hashable | None = None  # the source video, if known; otherwise inferred from `name`


def compute_image_digest(image: SampleImage | None) -> str | None:
    """A hash of the content, independent of the file's name. None if it cannot be read."""
    if isinstance(image, Path):
        with suppress(OSError), image.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    if image is None or isinstance(image, Path):
        return None
    return hashlib.sha256(image if isinstance(image, bytes) else image.tobytes()).hexdigest()[:16]


def group_items(items: Sequence[SplitItem]) -> list[list[int]]:
    """The indices of `items` in groups, each of which belongs on one side of a split."""
    duplicates, videos = find_related_items(items)
    return merge_groups(len(items), duplicates + videos)


def find_related_items(items: Sequence[SplitItem]) -> tuple[list[list[int]], list[list[int]]]:
    """Index lists of duplicates, and of each video's frames in time order."""
    thumbnails = [_read_thumbnail(item.image) for item in items]
    copies: defaultdict[Hashable, list[int]] = defaultdict(list)
    videos: defaultdict[Hashable, list[int]] = defaultdict(list)
    sequences: defaultdict[str, list[tuple[int, str, int]]] = defaultdict(list)
    for index, item in enumerate(items):
        *directories, file_name = item.name.replace("\\", "/").split("/")
        stem, is_roboflow = _ROBOFLOW_SUFFIX.subn("", file_name.rpartition(".")[0] or file_name)
        stem = "/".join([*(name for name in directories if not parse_exact_split_name(name)), stem])
        if is_roboflow:
            copies["name", stem].append(index)
        if digest := compute_image_digest(item.image):
            copies[digest].append(index)
        if item.video is not None:
            videos[item.video].append(index)
        elif match := _FRAME_NAME.fullmatch(stem):
            sequences[match[1]].append((int(match[2]), match[2], index))
    for prefix, frames in sequences.items():
        indices = [index for _, _, index in sorted(frames)]
        first = items[indices[0]].image
        is_tagged = isinstance(first, Path) and read_provenance_tag(first) == VIDEO_FRAME_TAG
        if is_tagged or _is_video(prefix, frames[0][1], [thumbnails[index] for index in indices]):
            videos["sequence", prefix] = indices
    duplicates = [indices for indices in copies.values() if len(indices) > 1]
    return [*duplicates, *_find_near_duplicates(thumbnails)], list(videos.values())


def merge_groups(item_count: int, groups: list[list[int]]) -> list[list[int]]:
    """The connected components of overlapping index lists, by union-find."""
    parents = list(range(item_count))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for group in groups:
        for index in group[1:]:
            parents[find_root(index)] = find_root(group[0])
    components = defaultdict(list)
    for index in range(item_count):
        components[find_root(index)].append(index)
    return list(components.values())


def _is_video(prefix: str, number: str, thumbnails: list[Thumbnail | None]) -> bool:
    """Photos are numbered too, so a name without a video marker needs similar neighbours."""
    if len(thumbnails) < 2 or _VIDEO_MARKER.search(prefix):
        return len(thumbnails) > 1
    has_frame_pattern = prefix.endswith("_") and len(number) == 6  # as frame extractors write
    pairs = [(a, b) for a, b in pairwise(thumbnails) if a is not None and b is not None]
    if not pairs:
        return has_frame_pattern
    correlations = [np.corrcoef(a, b)[0, 1] for a, b in pairs[:: len(pairs) // 64 + 1]]
    return bool(np.median(correlations) > (0.6 if has_frame_pattern else 0.95))


def _find_near_duplicates(thumbnails: list[Thumbnail | None]) -> Iterator[list[int]]:
    """Resized or recompressed copies. Locality-sensitive hashing keeps the search linear."""
    shape = (_HASH_BANDS * _BITS_PER_BAND, 3 * _THUMBNAIL_SIZE**2)
    projections = np.random.default_rng(0).standard_normal(shape, np.float32)
    buckets: defaultdict[Hashable, list[tuple[int, Thumbnail]]] = defaultdict(list)
    for index, thumbnail in enumerate(thumbnails):
        if thumbnail is None:
            continue
        values = thumbnail.astype(np.float32)
        signs = (projections @ (values - values.mean()) > 0).reshape(_HASH_BANDS, -1)
        matching = [buckets[band, bits.tobytes()] for band, bits in enumerate(signs)]
        for other_index, other in (entry for bucket in matching for entry in bucket):
            if np.abs(values - other).max() <= _MAX_DUPLICATE_DIFFERENCE:
                yield [other_index, index]
                break
        else:  # only originals are compared with, so that similar images do not form a chain
            for bucket in matching:
                bucket.append((index, thumbnail))
                del bucket[:-_MAX_BUCKET_SIZE]


def _read_thumbnail(source: SampleImage | None) -> Thumbnail | None:
    """None if the image is unreadable, or too uniform to tell from another."""
    if source is None:
        return None
    size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    image: SampleImage | Image.Image = source
    if not isinstance(source, np.ndarray):
        file = source if isinstance(source, Path) else io.BytesIO(source)
        with suppress(Exception), Image.open(file, formats=["JPEG"]) as jpeg:
            jpeg.draft("RGB", (8 * _THUMBNAIL_SIZE,) * 2)  # decodes at up to 1/8 scale
            image = ImageOps.exif_transpose(jpeg)
    try:
        thumbnail = np.asarray(read_image(image).resize(size, Image.Resampling.BILINEAR))
    except ImageError:
        return None
    is_uniform = np.ptp(thumbnail, axis=(0, 1)).max() <= 2 * _MAX_DUPLICATE_DIFFERENCE
    return None if is_uniform else thumbnail.ravel()
