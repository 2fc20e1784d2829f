"""What models return, and what writers, metrics and drawing take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deixis.core.errors import DeixisError, import_extra
from deixis.core.masks import Region, Rle, convert_to_rle

if TYPE_CHECKING:
    from PIL import Image

    from deixis.media.images import ImageLike

Span = tuple[int, int]  # caption[start:end]


class LabelList(list[str]):
    """A list that compares elementwise with a string, so `labels == "cat"` is a boolean mask."""

    __slots__ = ()

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([label == other for label in self], dtype=bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


@dataclass(frozen=True, eq=False, slots=True)
class Detections:
    """The objects of one image, as parallel arrays. Index it as you would an array."""

    boxes: NDArray[np.float32]  # [N, 4]: x1, y1, x2, y2 in pixels of the EXIF-oriented image
    labels: list[str]
    label_ids: NDArray[np.int64]  # [N]
    image_size: tuple[int, int]  # width, height
    scores: NDArray[np.float32] | None = None  # [N]; ground truth has none
    regions: list[Region] | None = None  # `masks`, not yet decoded
    spans: list[list[Span]] | None = None  # for each box, its ranges in `caption`
    caption: str | None = None
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)  # further values, each [N]
    source: str | None = None  # the path that a model read the image from

    def __post_init__(self) -> None:
        if type(self.labels) is not LabelList:
            object.__setattr__(self, "labels", LabelList(self.labels))
        rows = (self.labels, self.label_ids, self.scores, self.regions, self.spans)
        for values in (*rows, *self.columns.values()):
            if values is not None and len(values) != len(self.boxes):
                raise ValueError(f"{len(self.boxes)} boxes, but a field has {len(values)} values")

    @property
    def masks(self) -> NDArray[np.bool_] | None:
        """[N, H, W], decoded on each access; `regions[i].decode()` gives one alone."""
        if self.regions is None:
            return None
        masks = np.empty((len(self), *self.image_size[::-1]), dtype=bool)
        for mask, region in zip(masks, self.regions, strict=True):
            mask[:] = region.decode()
        return masks

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int | slice | ArrayLike) -> Detections:
        if isinstance(index, bool | np.bool_ | str):
            raise TypeError(
                f"index must be an integer, a slice or an array, got {index!r}. "
                'To select a label, use detections.filter_labels("cat").'
            )
        rows = np.atleast_1d(np.arange(len(self))[index])  # type: ignore[index]
        return replace(
            self,
            boxes=self.boxes[rows],
            labels=[self.labels[row] for row in rows],
            label_ids=self.label_ids[rows],
            scores=None if self.scores is None else self.scores[rows],
            regions=None if self.regions is None else [self.regions[row] for row in rows],
            spans=None if self.spans is None else [self.spans[row] for row in rows],
            columns={name: values[rows] for name, values in self.columns.items()},
        )

    def filter_labels(self, *labels: str) -> Detections:
        """The rows that have one of `labels`."""
        return self[np.array([label in labels for label in self.labels], dtype=bool)]

    def __add__(self, other: Detections) -> Detections:
        return self.concatenate([self, other]) if isinstance(other, Detections) else NotImplemented

    @staticmethod
    def concatenate(results: Iterable[Detections]) -> Detections:
        """Join results for one image, in order. Each label keeps one distinct label id."""
        parts = list(results)
        if len(sizes := {part.image_size for part in parts}) != 1:
            raise DeixisError(f"results must have one image_size, got {sorted(sizes)}.")
        parts = [part for part in parts if len(part)] or parts[:1]
        fields = [
            {*part.columns, *(x for x in ("scores", "regions") if getattr(part, x) is not None)}
            for part in parts
        ]
        if missing := set.union(*fields) - set.intersection(*fields):
            raise DeixisError(f"Only some of the results have {', '.join(sorted(missing))}.")
        first = parts[0]
        has_spans = all(part.spans is not None and part.caption == first.caption for part in parts)

        def join_lists(name: str) -> list[Any]:
            return [value for part in parts for value in getattr(part, name)]

        return Detections(
            np.concatenate([part.boxes for part in parts]),
            join_lists("labels"),
            _merge_label_ids(join_lists("labels"), join_lists("label_ids")),
            first.image_size,
            None if first.scores is None else np.array(join_lists("scores"), np.float32),
            None if first.regions is None else join_lists("regions"),
            join_lists("spans") if has_spans else None,
            first.caption if has_spans else None,
            {name: np.concatenate([x.columns[name] for x in parts]) for name in first.columns},
            first.source if all(part.source == first.source for part in parts) else None,
        )

    def __repr__(self) -> str:
        width, height = self.image_size
        lines = [f"Detections: {len(self)} in a {width}×{height} image"]
        for row, label in enumerate(self.labels[:20]):
            score = "" if self.scores is None else f" {self.scores[row]:.2f}"
            lines.append(f"  {label!r}{score} {[round(x) for x in self.boxes[row].tolist()]}")
        return "\n".join(lines + ["  ..."] * (len(self) > 20))

    def _repr_html_(self) -> str:
        from deixis.media.notebook import render_detections_html

        return render_detections_html(self)

    def to_dict(self) -> dict[str, Any]:
        """JSON values. A mask is COCO's uncompressed run-length encoding."""
        rows: list[dict[str, Any]] = []
        for row, label in enumerate(self.labels):
            values: dict[str, Any] = {"label": label}
            if self.scores is not None:
                values["score"] = round(float(self.scores[row]), 5)
            values["box"] = [round(x, 2) for x in self.boxes[row].tolist()]
            if self.spans is not None:
                values["spans"] = [list(span) for span in self.spans[row]]
            values |= {name: column[row].tolist() for name, column in self.columns.items()}
            if self.regions is not None:
                values["mask"] = convert_to_rle(self.regions[row]).to_coco(compressed=False)
            rows.append(values)
        width, height = self.image_size
        caption = {} if self.caption is None else {"caption": self.caption}
        return {
            "image": self.source,
            "width": width,
            "height": height,
            **caption,
            "detections": rows,
        }

    def to_table(self) -> dict[str, list[Any]]:
        """Columns with a value for each box, for `pandas.DataFrame` and similar constructors."""
        table: dict[str, list[Any]] = {
            "image": [self.source] * len(self),
            "label": list(self.labels),
        }
        arrays = {"label_id": self.label_ids, "score": self.scores}
        arrays |= dict(zip(("x1", "y1", "x2", "y2"), self.boxes.T, strict=True)) | self.columns
        return table | {name: x.tolist() for name, x in arrays.items() if x is not None}

    def draw(self, image: ImageLike) -> Image.Image:
        """A copy of `image` with these boxes, masks and labels on it."""
        from deixis.media.drawing import draw_detections

        return draw_detections(image, self)

    def cut_out(self, image: ImageLike) -> list[Image.Image]:
        """For each mask, an RGBA image that is cropped to it and transparent outside it."""
        from deixis.media.drawing import create_cutouts

        return list(create_cutouts(image, self))

    def to_supervision(self) -> Any:
        """These detections as a `supervision.Detections`."""
        return import_extra("supervision", "supervision").Detections(
            xyxy=self.boxes,
            mask=self.masks,
            confidence=self.scores,
            class_id=self.label_ids,
            tracker_id=self.columns.get("track_id"),
            data={"class_name": np.array(self.labels, dtype=str), **self.columns},
        )

    @staticmethod
    def from_supervision(
        detections: Any, image_size: tuple[int, int], class_names: Sequence[str] | None = None
    ) -> Detections:
        """`image_size` is (width, height). Labels come from `class_names`, else from the data."""
        columns = {name: np.asarray(values) for name, values in detections.data.items()}
        labels, label_ids = columns.pop("class_name", None), detections.class_id
        if class_names is not None and label_ids is not None:
            if not all(0 <= index < len(class_names) for index in label_ids):
                raise DeixisError(
                    f"class_names has {len(class_names)} items, too few for class_id."
                )
            labels = np.array([class_names[index] for index in label_ids])
        if labels is None and len(detections):
            raise DeixisError("class_names and class_id are required if data has no class_name.")
        names = [] if labels is None else list(map(str, labels))
        if detections.tracker_id is not None:
            columns["track_id"] = np.asarray(detections.tracker_id, np.int64)
        masks, scores = detections.mask, detections.confidence
        if masks is not None and len(masks) and tuple(masks.shape[:0:-1]) != tuple(image_size):
            raise DeixisError(f"image_size must be {masks.shape[:0:-1]}, got {image_size}.")
        return Detections(
            np.asarray(detections.xyxy, np.float32),
            names,
            _merge_label_ids(names, [0] * len(names))
            if label_ids is None
            else np.asarray(label_ids, np.int64),
            image_size,
            None if scores is None else np.asarray(scores, np.float32),
            None if masks is None else [Rle.encode(np.asarray(mask, bool)) for mask in masks],
            columns=columns,
        )


def _merge_label_ids(labels: list[str], label_ids: list[int]) -> NDArray[np.int64]:
    """Each label takes its first id, or a new one if an earlier label has that id."""
    id_by_label: dict[str, int] = {}
    used_ids, new_ids = set[int](), count(max(label_ids, default=0) + 1)
    for label, label_id in zip(labels, label_ids, strict=True):
        if label not in id_by_label:
            id_by_label[label] = next(new_ids) if label_id in used_ids else label_id
            used_ids.add(label_id)
    return np.array([id_by_label[label] for label in labels], np.int64)
