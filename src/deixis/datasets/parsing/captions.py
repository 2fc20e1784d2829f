"""The association of boxes with the character spans of a caption."""

from collections.abc import Iterable, Sequence
from typing import Any

from deixis.core.detections import Span
from deixis.core.sample import Phrase
from deixis.datasets.parsing.records import Record


def parse_spans(caption: str, ranges: Iterable[Any]) -> tuple[Span, ...]:
    """Return the sorted spans, each clipped to the end of `caption`."""
    spans = sorted({(int(start), min(int(end), len(caption))) for start, end in ranges})
    if not all(0 <= start < end for start, end in spans):
        raise ValueError(f"the spans {ranges} are not within the caption {caption!r}")
    return tuple(spans)


def create_phrase(caption: str, spans: Sequence[Span], types: Iterable[str] = ()) -> Phrase:
    text = " ".join(caption[start:end] for start, end in spans)
    return Phrase(text, tuple(spans), tuple(map(str, types)))


def add_phrases(record: Record) -> None:
    """Add a phrase for each shape whose spans belong to no phrase yet."""
    phrases = {phrase.spans: phrase for phrase in record.phrases}
    declared = {span for spans in phrases for span in spans}
    for shape in record.shapes:
        if not declared.issuperset(shape.spans):
            phrases.setdefault(tuple(shape.spans), create_phrase(record.caption or "", shape.spans))
    record.phrases = tuple(phrases[spans] for spans in sorted(phrases))
