"""`split.json`: the images that a model was trained and validated on.

An image is identified by the digest of its content, so a dataset can be moved, renamed or
converted. Generated datasets are identified by their URI and their number of training samples.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from deixis.core.errors import DatasetError, translate_errors
from deixis.core.sample import Sample
from deixis.datasets.files import MALFORMED_DATA_ERRORS
from deixis.datasets.splits.grouping import compute_image_digest

FILE_NAME, FORMAT_KEY, FORMAT_VERSION = "split.json", "deixis_split_format", 1


@dataclass
class SavedSplit:
    """`train` and `val` map image digests to names. `generated` maps URIs to sample counts."""

    train: dict[str, str] = field(default_factory=dict)
    val: dict[str, str] = field(default_factory=dict)
    generated: dict[str, int] = field(default_factory=dict)

    def add_samples(self, split: str, samples: Iterable[Sample]) -> None:
        """Record `samples` under "train" or "val"."""
        names = {"train": self.train, "val": self.val}[split]
        for sample in {sample.image_key: sample for sample in samples}.values():
            if digest := compute_image_digest(sample.image):
                names.setdefault(digest, sample.name)

    def add_generated(self, uri: object, training_count: int) -> None:
        """Record that the first `training_count` samples of a `scenes:` URI are trained on."""
        key = _normalize_uri(uri)
        self.generated[key] = max(training_count, self.generated.get(key, 0))

    def merge_split(self, other: Self) -> None:
        self.train |= other.train
        self.val |= other.val
        for uri, count in other.generated.items():
            self.generated[uri] = max(count, self.generated.get(uri, 0))

    def find_splits(self, samples: Sequence[Sample], uri: object = "") -> list[str | None]:
        """For each sample "train", "val" or None. An image in both splits counts as "train"."""
        images = {sample.image_key: sample.image for sample in samples}
        digests = {key: compute_image_digest(image) for key, image in images.items()}
        splits = dict.fromkeys(self.val, "val") | dict.fromkeys(self.train, "train")
        generated_count = self.generated.get(_normalize_uri(uri), 0)
        return [
            "train" if index < generated_count else splits.get(digests[sample.image_key] or "")
            for index, sample in enumerate(samples)
        ]

    def write(self, directory: Path, include_names: bool = False) -> None:
        """Write into a staged `directory`."""
        (directory / FILE_NAME).write_bytes(self.to_json(include_names))

    def to_json(self, include_names: bool = False) -> bytes:
        """Names are omitted by default: models get shared."""
        content: dict[str, object] = {FORMAT_KEY: FORMAT_VERSION, "generated": self.generated}
        for split, names in (("train", self.train), ("val", self.val)):
            content[split] = names if include_names else dict.fromkeys(sorted(names), "")
        return (json.dumps(content, indent=0) + "\n").encode()

    @classmethod
    def read(cls, directory: Path) -> Self | None:
        """The split saved in a run, model or adapter directory. None if it has none."""
        path = directory / FILE_NAME
        with translate_errors(DatasetError, f"Cannot read the saved split {path}"):
            return cls.parse(path.read_bytes(), str(path)) if path.is_file() else None

    @classmethod
    def parse(cls, data: bytes, source: str) -> Self | None:
        """None if `data` is JSON that another program wrote. `source` names it in errors."""
        context = f"Cannot read the saved split {source}"
        with translate_errors(DatasetError, context, *MALFORMED_DATA_ERRORS, RecursionError):
            content = json.loads(data)
            if FORMAT_KEY not in content:
                return None
            if (version := content[FORMAT_KEY]) != FORMAT_VERSION:
                raise DatasetError(
                    f"{source} has format version {version!r}, expected {FORMAT_VERSION}. "
                    "Upgrade deixis."
                )
            generated = {uri: int(count) for uri, count in dict(content["generated"]).items()}
            return cls(dict(content["train"]), dict(content["val"]), generated)


def _normalize_uri(uri: object) -> str:
    """Sample `i` shows the same scene for every task, `count` and `size`."""
    path, *settings = re.split("[?&]", str(uri))
    ignored = re.compile("(count|size)=.*|seed=0|pairs=all|cone=(0|false|no)|")
    retained = sorted(setting for setting in settings if not ignored.fullmatch(setting))
    return "&".join([path.partition(":")[0], *retained])
