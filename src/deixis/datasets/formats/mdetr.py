"""MDETR's caption JSON: COCO with one image entry per caption, and character spans per box."""

from typing import Any

from deixis.core.sample import Sample
from deixis.datasets.files import parse_flag, parse_source_id
from deixis.datasets.parsing.captions import add_phrases, create_phrase, parse_spans
from deixis.datasets.parsing.records import ParsedAnnotations, Record

Entry = dict[str, Any]

_CAPTION_KEYS = {"tokens_positive", "tokens", "tokens_negative", "tokens_positive_eval", "answer"}
_REFERRING = ("refcoco", "refexp", "phrasecut")  # prefixes of `dataset_name`


def has_captions(images: list[Entry], annotations: list[Entry]) -> bool:
    """Whether the boxes refer to spans of the captions."""
    keys = {key for entry in images[:1] + annotations[:1] for key in entry or ()}
    return "caption" in keys and not _CAPTION_KEYS.isdisjoint(keys) and bool(images)


def finalize_records(
    parsed: ParsedAnnotations, images: list[tuple[Record, Entry]], marks_targets: bool
) -> None:
    """Determine the task, and group the parsed boxes into phrases."""
    parsed.format, parsed.task = "mdetr", "ground"
    if all("answer" in entry for _, entry in images):
        parsed.task = "ask"
    elif all(_is_referring(entry) for _, entry in images) or marks_targets:
        parsed.task = "refer"

    def finalize_record(image: tuple[Record, Entry]) -> None:
        record, entry = image
        record.question_type = entry.get("question_type")
        if parsed.task == "refer":
            _keep_mentions(record)
            record.set_expression(record.caption or "", record.shapes)
        else:
            record.shapes = [shape for shape in record.shapes if shape.referred]
            _group_phrases(record, entry, parsed)
        if parsed.task == "ask":
            record.answer = None if entry["answer"] is None else str(entry["answer"])
            record.question_id = parse_source_id(entry.get("questionId", entry["id"]))
            record.is_balanced = parse_flag(entry["isBalanced"]) if "isBalanced" in entry else None
        parsed.records.append(record)

    parsed.records = []
    numbered = ((record.image_id, (record, entry)) for record, entry in images)
    parsed.parse_each(images[0][0].file, "image", numbered, finalize_record)


def _is_referring(entry: Entry) -> bool:
    return str(entry.get("dataset_name")).lower().startswith(_REFERRING)


def _keep_mentions(record: Record) -> None:
    """Keep each box's spans as its noun phrase: for RefCOCO, the head of the expression."""
    record.has_mentions = True
    for shape in record.shapes:
        shape.mention = shape.spans or [(0, len(record.caption or ""))]


def _group_phrases(record: Record, entry: Entry, parsed: ParsedAnnotations) -> None:
    caption = record.caption or ""
    declared = [parse_spans(caption, spans) for spans in entry.get("tokens_positive_eval") or []]
    types = entry.get("phrase_types") or [()] * len(declared)
    phrases = zip(declared, types, strict=True)
    record.phrases = tuple(
        create_phrase(caption, spans, phrase_types) for spans, phrase_types in phrases if spans
    )
    if any(not shape.spans for shape in record.shapes):
        parsed.report_problem(
            record.file, f"boxes of image {record.image_id} have no caption spans; left out"
        )
        record.shapes = [shape for shape in record.shapes if shape.spans]
    declared_spans = {span for spans in declared for span in spans}
    for shape in record.shapes:
        if not declared_spans.issuperset(shape.spans):  # a box's spans may be trimmed or merged
            overlapping = [
                spans
                for spans in declared
                if any(a < end and start < b for a, b in spans for start, end in shape.spans)
            ]
            shape.spans = sorted({span for spans in overlapping for span in spans}) or shape.spans
    add_phrases(record)


def build_image_fields(sample: Sample, task: str) -> Entry:
    """Return the additional fields of an image entry that has a caption."""
    fields: Entry = {
        "caption": sample.caption,
        "dataset_name": "refexp" if task == "refer" else task,
        "original_id": sample.image_id,
        "tokens_positive_eval": [phrase.spans for phrase in sample.phrases],
    }
    if any(phrase.types for phrase in sample.phrases):
        fields["phrase_types"] = [phrase.types for phrase in sample.phrases]
    if sample.question_type is not None:
        fields["question_type"] = sample.question_type
    if task == "ask":
        fields["answer"] = sample.answer
    if sample.question_id is not None:
        fields["questionId"] = sample.question_id
    if sample.is_balanced is not None:
        fields["isBalanced"] = sample.is_balanced
    return fields
