"""PhraseCut: phrases on Visual Genome images, each with the polygons of its referents."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from deixis.core.masks import Polygons, Rle
from deixis.datasets.files import list_files, parse_source_id, read_json, translate_read_errors
from deixis.datasets.parsing.records import (
    AnnotationSource,
    ParsedAnnotations,
    Record,
    Shape,
    parse_box,
    parse_image_size,
    require_mask_size,
)


class _OutlinedPolygons(Polygons):
    """Rasterized as in PhraseCut's evaluator: integer vertices, boundary included."""

    def to_rle(self) -> Rle:
        mask = Image.new("1", (self.width, self.height))
        for part in self.parts:
            ImageDraw.Draw(mask).polygon(part.astype(int).tolist(), fill=1, outline=1)
        return Rle.encode(np.asarray(mask))


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    file = source.files[0]
    parsed = ParsedAnnotations("phrasecut", "refer")
    sizes = {}
    for listing in list_files(file.parent, ".json"):
        if listing.name.startswith("image_data"):
            with translate_read_errors(listing):
                for image in read_json(listing):
                    sizes[parse_source_id(image["image_id"])] = parse_image_size(
                        image["width"], image["height"]
                    )

    def add(task: dict[str, Any]) -> None:
        key = parse_source_id(task["image_id"])
        record = Record(
            file, f"{key}.jpg", sizes.get(key), image_id=key, polygon_type=_OutlinedPolygons
        )
        if record.size:
            require_mask_size(record.size)  # its polygons are rasterized into a full image
        record.question_type = (task.get("phrase_structure") or {}).get("type")
        shapes = [
            Shape("", parse_box(box), [part for part in parts if len(part) >= 4] or None)
            for box, parts in zip(task["instance_boxes"], task["Polygons"], strict=True)
        ]
        parsed.records.append(record.set_expression(task["phrase"], shapes))

    parsed.parse_each(file, "phrase", enumerate(read_json(file, _pack_polygons), 1), add)
    return parsed


def _pack_polygons(entry: dict[str, Any]) -> dict[str, Any]:
    if "Polygons" in entry:
        entry["Polygons"] = [
            [np.array(part, np.float64).reshape(-1, 2).ravel() for part in parts]
            for parts in entry["Polygons"]
        ]
    return entry
