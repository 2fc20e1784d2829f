"""A metric recomputed on bootstrap resamples, each of which is a row of sample weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deixis.metrics.overlap import Flags, Floats, Indices

Weights = NDArray[np.int32]  # [resample, sample]: how many times each sample was drawn

RECALL_LEVELS = np.linspace(0, 1, 101)
RESAMPLE_COUNT = 1000
_RESAMPLES_PER_BATCH = 50


@dataclass(frozen=True, slots=True)
class RatioStatistic:
    """A ratio of two sums over items, such as an accuracy or a class's panoptic quality."""

    sample_indices: Indices  # [item]
    numerators: Floats  # [item]
    denominators: Floats  # [item]

    def resample(self, weights: Weights) -> Floats:
        """[resample]; NaN where no item was drawn."""
        drawn = weights[:, self.sample_indices]
        with np.errstate(invalid="ignore"):
            return (drawn @ self.numerators) / (drawn @ self.denominators)


@dataclass(frozen=True, slots=True)
class ApStatistic:
    """The AP of one class. Matching is per image, so a resample only reweights the matches."""

    sample_indices: Indices  # [object]
    prediction_samples: Indices  # [prediction], by descending score
    is_hit: Flags  # [IoU threshold, prediction]
    is_counted: Flags  # [IoU threshold, prediction]: a hit or a false positive

    def resample(self, weights: Weights) -> Floats:
        """[resample]; NaN where no object was drawn."""
        object_counts = weights[:, self.sample_indices].sum(axis=1)
        # Most predictions are false at every IoU threshold; they need only one cumulative sum.
        rows = np.flatnonzero((self.is_hit | ~self.is_counted).any(axis=0))
        drawn = weights[:, self.prediction_samples[: rows.max(initial=-1) + 1]]
        ranks, drawn = drawn.cumsum(axis=1, dtype=np.int32)[:, rows], drawn[:, rows]
        total = np.zeros(len(weights))
        for is_hit, is_counted in zip(self.is_hit[:, rows], self.is_counted[:, rows], strict=True):
            hits = drawn[:, is_hit].cumsum(axis=1)
            counted = (ranks - (drawn * ~is_counted).cumsum(axis=1))[:, is_hit]
            precision = hits / np.maximum(counted, 1)
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            recall = hits / np.maximum(object_counts, 1)[:, None]
            reached_levels = np.searchsorted(RECALL_LEVELS, recall, side="right")
            total += (envelope * np.diff(reached_levels, axis=1, prepend=0)).sum(axis=1)
        return np.where(object_counts > 0, total / len(self.is_hit) / len(RECALL_LEVELS), np.nan)


Statistic = RatioStatistic | ApStatistic


def draw_weights(image_indices: Indices, seed: int = 0) -> Iterator[Weights]:
    """Batches of resamples of whole images. `image_indices` gives each sample's image."""
    generator, image_count = np.random.default_rng(seed), int(image_indices.max()) + 1
    probabilities = np.full(image_count, 1 / image_count)
    for _ in range(RESAMPLE_COUNT // _RESAMPLES_PER_BATCH):
        counts = generator.multinomial(image_count, probabilities, _RESAMPLES_PER_BATCH)
        yield counts.astype(np.int32)[:, image_indices]
