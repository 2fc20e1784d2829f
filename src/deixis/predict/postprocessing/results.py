"""From the queries selected in one or more passes to `Detections`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from deixis.core.boxes import to_pixel_boxes
from deixis.core.detections import Detections
from deixis.networks.base import Outputs
from deixis.nn.positions import ImageFeatures
from deixis.predict.postprocessing.scoring import SelectedQueries
from deixis.predict.postprocessing.segments import decode_instance_masks, decode_panoptic_segments
from deixis.predict.preprocessing.images import PreprocessedImage


@dataclass(frozen=True)
class QueryPredictions:
    """One image's selected queries from one pass, with only the outputs that they need."""

    selected: SelectedQueries  # its labels are the caller's ids
    boxes: Tensor  # [N, 4]: cx, cy, w, h
    mask_inputs: tuple[Tensor, Tensor] | None  # queries [N, C] and memory [T, C]

    @classmethod
    def from_outputs(
        cls, outputs: Outputs, batch_index: int, selected: SelectedQueries, masks: bool
    ) -> "QueryPredictions":
        rows = selected.queries
        needs_masks = masks and len(rows) > 0
        inputs = (
            (outputs.last.queries[batch_index, rows], outputs.memory[batch_index])
            if needs_masks
            else None
        )
        return cls(selected, outputs.last.boxes[batch_index, rows].cpu(), inputs)


@dataclass(frozen=True)
class DetectionsBuilder:
    """Builds the detections of one image. Masks are computed for the reported queries only."""

    mask_head: Callable[[Tensor, Tensor, ImageFeatures], Tensor] | None
    features: ImageFeatures  # of this image alone
    image: PreprocessedImage
    names: Sequence[str]

    def build_instances(
        self, passes: list[QueryPredictions], masks: bool, max_count: int | None = None
    ) -> Detections:
        detections, order = self._collect_boxes(passes, max_count)
        if not masks:
            return detections
        logits = self._compute_mask_logits(passes, order)
        return replace(detections, regions=decode_instance_masks(logits, self.image.size))

    def build_panoptic(
        self, predictions: QueryPredictions, stuff: set[int], classes: list[int]
    ) -> Detections:
        """`classes` are the model's own, for each query; those of `stuff` merge."""
        detections, order = self._collect_boxes([predictions], None)
        classes = [classes[row] for row in order.tolist()]
        groups = [classes.index(c) if c in stuff else row for row, c in enumerate(classes)]
        sizes = (self.image.resized.size, self.image.size)
        segments = decode_panoptic_segments(
            self._compute_mask_logits([predictions], order), groups, *sizes
        )
        return replace(
            detections[np.array(list(segments), dtype=int)],
            boxes=np.array([x.box for x in segments.values()], np.float32).reshape(-1, 4),
            regions=list(segments.values()),
            columns={"is_thing": np.array([classes[row] not in stuff for row in segments], bool)},
        )

    def _collect_boxes(
        self, passes: list[QueryPredictions], max_count: int | None
    ) -> tuple[Detections, Tensor]:
        scores = torch.cat([x.selected.scores for x in passes])
        order = scores.argsort(descending=True, stable=True)[:max_count]
        label_ids = torch.cat([x.selected.labels for x in passes])[order].numpy()
        boxes = torch.cat([x.boxes for x in passes])[order]
        detections = Detections(
            boxes=to_pixel_boxes(boxes, self.image.size).numpy(),
            # Filtered panoptic classes compete for pixels, and are removed afterwards.
            labels=[self.names[i] if i >= 0 else "" for i in label_ids.tolist()],
            label_ids=label_ids,
            image_size=self.image.size,
            scores=scores[order].numpy(),
            source=self.image.source,
        )
        return detections, order

    def _compute_mask_logits(self, passes: list[QueryPredictions], order: Tensor) -> Tensor:
        assert self.mask_head is not None
        finest = self.features.finer_maps[0]
        logits = finest.new_empty(len(order), *finest.shape[2:], dtype=torch.float32)
        start = 0
        for chunk in passes:
            end = start + len(chunk.boxes)
            rows = ((order >= start) & (order < end)).nonzero()[:, 0]
            if chunk.mask_inputs and len(rows):
                queries, memory = chunk.mask_inputs
                queries = queries[order[rows] - start]
                logits[rows] = self.mask_head(queries[None], memory[None], self.features)[0]
            start = end
        return logits
