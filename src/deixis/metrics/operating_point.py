"""The best threshold for each class, and the errors that remain at those thresholds."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from deixis.core.detections import Detections
from deixis.core.sample import Sample
from deixis.metrics.matching import Instances, Matcher
from deixis.metrics.overlap import MIN_IOU, Flags, Floats, Indices, compute_box_iou
from deixis.metrics.results import (
    MAX_FAILURE_CASES,
    BoxError,
    Confusions,
    ErrorGroup,
    FailureCase,
    Metrics,
)

LOOSE_IOU = 0.75  # a hit below this IoU is a loose box
_MIN_OBJECTS = 10  # with fewer, a per-class threshold would be fitted to noise
_MAX_EXAMPLES = 8  # for each class and kind of error
_MIN_NEIGHBOR_IOU = 0.1


class OperatingPoint:
    """Thresholds that give the highest F1 at IoU 0.5.

    A class with few objects or no hit takes the threshold that is best for all classes together.
    If nothing is a hit, there are no thresholds.
    """

    def __init__(self, matcher: Matcher, class_count: int, is_included: Flags, is_exempt: Flags):
        self._matcher = matcher
        objects, predicted = matcher.ground_truth, matcher.predicted
        is_included = is_included & ~_is_secondary_label(predicted)
        self._matches = matches = self._match_pairs(
            matcher.same_label & is_included[matcher.pair_prediction]
        )
        is_hit = np.append(~objects.ignored, False)[matches]
        is_counted = is_hit | (is_included & (matches < 0) & ~is_exempt)
        self._object_counts = counts = np.bincount(
            objects.label[~objects.ignored], minlength=class_count
        )

        rows = matcher.by_score[is_counted[matcher.by_score]]
        total = int(counts.sum())
        self.common_threshold = _find_threshold(predicted.score[rows], is_hit[rows], total)
        self.thresholds = np.empty(0)
        is_reported = is_counted
        if self.common_threshold is not None:
            self.thresholds = np.full(class_count, self.common_threshold)
            for label, rows in enumerate(matcher.group_by_label(is_counted, class_count)):
                if counts[label] >= _MIN_OBJECTS and is_hit[rows].any():
                    scores = predicted.score[rows]
                    self.thresholds[label] = _find_threshold(scores, is_hit[rows], counts[label])
            is_reported = is_counted & (predicted.score >= self.thresholds[predicted.label])

        self._is_reported = is_reported
        self._is_correct, self._is_false = is_reported & is_hit, is_reported & ~is_hit
        self._is_missed = ~objects.ignored
        self._is_missed[matches[self._is_correct]] = False
        self._hit_counts = np.bincount(predicted.label[self._is_correct], minlength=class_count)
        self._reported_counts = np.bincount(predicted.label[is_reported], minlength=class_count)

    def get_metrics(self, label: int) -> Metrics:
        hit_count, reported_count = int(self._hit_counts[label]), int(self._reported_counts[label])
        return {
            "threshold": float(self.thresholds[label]) if self.thresholds.size else None,
            "precision": hit_count / reported_count if reported_count else None,
            "recall": hit_count / int(self._object_counts[label]),
        }

    def count_confusions(self, names: Sequence[str]) -> Confusions:
        """A false prediction that lies on a missed object is a confusion of the two classes."""
        matcher = self._matcher
        objects, predicted = matcher.ground_truth, matcher.predicted
        matches = self._match_pairs(
            self._is_false[matcher.pair_prediction] & self._is_missed[matcher.pair_object]
        )
        is_unmatched = self._is_missed.copy()
        is_unmatched[matches[matches >= 0]] = False
        actual = np.where(self._is_correct, predicted.label, np.append(objects.label, -1)[matches])
        rows = self._is_reported
        pairs = Counter(zip(actual[rows].tolist(), predicted.label[rows].tolist(), strict=True))
        pairs.update((label, -1) for label in objects.label[is_unmatched].tolist())
        row_names = [*names, None]
        confusions: Confusions = Counter()
        for (label, predicted_label), count in pairs.items():
            confusions[row_names[label], row_names[predicted_label]] += count
        return confusions

    def collect_errors(self, names: Sequence[str]) -> dict[str, dict[str, ErrorGroup]]:
        """By class: the largest missed objects, the most confident false boxes, the loosest."""
        matcher, matches = self._matcher, self._matches
        objects, predicted = matcher.ground_truth, matcher.predicted
        ious = np.zeros(len(predicted))
        is_match = matches[matcher.pair_prediction] == matcher.pair_object
        ious[matcher.pair_prediction[is_match]] = matcher.pair_iou[is_match]

        def describe_missed(row: int) -> BoxError:
            image, box = int(objects.image[row]), objects.boxes[row]
            other = _find_neighbor(predicted, self._is_false, image, box)
            if other is None:
                return BoxError(image, box, None, "no box")
            summary = f"box: {names[predicted.label[other]]} {predicted.score[other]:.2f}"
            return BoxError(image, box, predicted.boxes[other], summary)

        def describe_false(row: int) -> BoxError:
            image, box = int(predicted.image[row]), predicted.boxes[row]
            summary = f"score {predicted.score[row]:.2f}"
            if (other := _find_neighbor(objects, is_valid, image, box)) is None:
                return BoxError(image, None, box, summary)
            summary += f", on {names[objects.label[other]]}"
            return BoxError(image, objects.boxes[other], box, summary)

        def describe_loose(row: int) -> BoxError:
            boxes = objects.boxes[matches[row]], predicted.boxes[row]
            return BoxError(int(predicted.image[row]), *boxes, f"IoU {ious[row]:.2f}")

        is_valid = ~objects.ignored
        errors: dict[str, dict[str, ErrorGroup]] = {}
        for kind, instances, is_error, priority, describe_error in (
            ("missed", objects, self._is_missed, -objects.area, describe_missed),
            ("false", predicted, self._is_false, -predicted.score, describe_false),
            ("loose", predicted, self._is_correct & (ious < LOOSE_IOU), ious, describe_loose),
        ):
            rows = np.flatnonzero(is_error)
            rows = rows[np.lexsort((priority[rows], instances.label[rows]))]
            groups = np.unique(instances.label[rows], return_index=True, return_counts=True)
            for label, start, count in zip(*(values.tolist() for values in groups), strict=True):
                examples = map(describe_error, rows[start : start + min(count, _MAX_EXAMPLES)])
                errors.setdefault(names[label], {})[kind] = ErrorGroup(count, list(examples))
        return errors

    def find_failure_cases(
        self, samples: Sequence[Sample], predictions: Sequence[Detections]
    ) -> list[FailureCase]:
        objects, predicted = self._matcher.ground_truth, self._matcher.predicted
        missed_counts = np.bincount(objects.image[self._is_missed], minlength=len(samples))
        false_counts = np.bincount(predicted.image[self._is_false], minlength=len(samples))
        error_counts = missed_counts + false_counts
        cases = []
        for image in np.argsort(-error_counts, kind="stable")[:MAX_FAILURE_CASES].tolist():
            object_rows, rows = objects.image == image, predicted.image == image
            is_valid, is_reported = ~objects.ignored[object_rows], self._is_reported[rows]
            is_correct = self._is_correct[rows][is_reported]
            case = FailureCase(
                samples[image],
                error_counts[image],
                f"{missed_counts[image]} missed, {false_counts[image]} false, "
                f"{is_correct.sum()} correct",
                samples[image].detections[is_valid],
                ~self._is_missed[object_rows][is_valid],
                predictions[image][is_reported],
                is_correct,
            )
            cases.append(case)
        return [case for case in cases if case.severity]

    def _match_pairs(self, pairs: Flags) -> Indices:
        ignored = self._matcher.ground_truth.ignored
        return self._matcher.match_pairs(pairs, ignored, np.array([MIN_IOU]))[0].astype(np.int64)


def _find_neighbor(instances: Instances, is_eligible: Flags, image: int, box: Floats) -> int | None:
    """The eligible row of `image` that overlaps `box` most, if any does noticeably."""
    start, end = np.searchsorted(instances.image, [image, image + 1]).tolist()
    ious = compute_box_iou(box[None], instances.boxes[start:end])[0] * is_eligible[start:end]
    return start + int(ious.argmax()) if ious.max(initial=0) >= _MIN_NEIGHBOR_IOU else None


def _is_secondary_label(predicted: Instances) -> Flags:
    """Ranking lists a box under several labels, but `detect` reports it under the best alone."""
    keys = np.column_stack([predicted.image, predicted.boxes])
    # Equal boxes have equal hashes, and one sort key is much faster than five.
    order = np.lexsort((-predicted.score, (keys * np.sqrt([2, 3, 5, 7, 11])).sum(axis=1)))
    keys, label, score = keys[order], predicted.label[order], predicted.score[order]
    is_first = np.diff(keys, axis=0, prepend=np.nan).any(axis=1)
    best = np.flatnonzero(is_first)[is_first.cumsum() - 1]
    is_secondary = np.empty(len(predicted), dtype=bool)
    is_secondary[order] = (label != label[best]) & (score < score[best])
    return is_secondary


def _find_threshold(scores: Floats, is_hit: Flags, object_count: int) -> float | None:
    """`scores` descend. The result lies between two of them, so rounding cannot change sides."""
    if not is_hit.any():
        return None
    f1 = 2 * is_hit.cumsum() / (np.arange(1, len(is_hit) + 1) + object_count)
    f1[:-1][scores[:-1] == scores[1:]] = 0  # no threshold separates equal scores
    last = int(f1.argmax())
    upper = float(scores[last])
    # There is no evidence below the lowest score, so stay close to it.
    lower = float(scores[last + 1]) if last + 1 < len(scores) else upper - abs(upper) / 50
    midpoint = (upper + lower) / 2
    rounded = (round(midpoint, digits) for digits in range(2, 12))
    return next((x for x in rounded if abs(x - midpoint) <= (upper - lower) / 4), midpoint)
