"""Writers of shapes that are derived from masks: polygons, rotated boxes and cut-outs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from deixis.core.detections import Detections
from deixis.core.errors import DatasetError, ImageError
from deixis.core.masks import Polygons, Region
from deixis.datasets.formats import coco, yolo
from deixis.datasets.image_search import split_extension
from deixis.datasets.parsing.polygons import fit_rotated_box, to_polygon_parts, to_single_polygon
from deixis.datasets.write_context import WriteContext, count_masks, get_flag_column, iter_rows
from deixis.media.drawing import create_cutouts


def write_coco_polygons(export: WriteContext) -> None:
    def convert_masks(detections: Detections) -> Detections:
        if detections.regions is None:
            return detections
        width, height = detections.image_size
        regions: list[Region] = []
        for row, region in zip(iter_rows(detections), detections.regions, strict=True):
            parts = None if row.crowd or not row.mask else to_polygon_parts(row.mask)
            regions.append(Polygons(height, width, parts) if parts else region)
        return replace(detections, regions=regions)

    coco.write_annotations(_map_detections(export, convert_masks))


def write_rotated_boxes(export: WriteContext) -> None:
    def fit_boxes(detections: Detections) -> Detections:
        detections, (width, height) = export.remove_crowds(detections), detections.image_size
        corners: NDArray[np.float64] = np.empty((len(detections), 4, 2))
        for target, row in zip(corners, iter_rows(detections), strict=True):
            points = to_single_polygon(row.mask) if row.mask else np.empty((0, 2))
            export.losses["objects without a mask kept their upright box"] += not len(points)
            upright = np.take(row.box, [[0, 1], [2, 1], [2, 3], [0, 3]])
            target[:] = fit_rotated_box(points) if len(points) else upright
        return replace(
            detections,
            boxes=np.concatenate([corners.min(1), corners.max(1)], axis=1).astype(np.float32),
            regions=[Polygons(height, width, [x.ravel()]) for x in corners],
            columns={},
        )

    yolo.write_annotations(_map_detections(export, fit_boxes))


def write_cutouts(export: WriteContext, get_directory_name: Callable[[str], str]) -> None:
    """`<class>/<image>-<number>.png`, where `number` counts the image's objects from 1."""
    for sample in export.samples:
        detections = export.remove_crowds(sample.detections)
        missing_count = len(detections) - count_masks(detections)
        export.losses["objects without a mask were left out (see --masks)"] += missing_count
        if missing_count == len(detections):
            continue
        detections = detections[get_flag_column(detections, "has_mask", True)]
        stem = split_extension(sample.name)[0]
        try:
            cutouts = create_cutouts(sample.require_image(), detections)
            for number, (label, image) in enumerate(
                zip(detections.labels, cutouts, strict=True), 1
            ):
                directory = export.folder / get_directory_name(label)
                directory.mkdir(parents=True, exist_ok=True)
                image.save(directory / f"{stem}-{number}.png")
        except (DatasetError, ImageError):
            export.losses["objects in unreadable images were left out"] += len(detections)


def _map_detections(
    export: WriteContext, function: Callable[[Detections], Detections]
) -> WriteContext:
    samples = [
        replace(x, detections=function(x.detections), mentions=x.mentions and function(x.mentions))
        for x in export.samples
    ]
    return replace(export, samples=samples)
