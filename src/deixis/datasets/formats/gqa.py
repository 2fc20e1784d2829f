"""GQA's questions: one JSON object, keyed by question id."""

from typing import Any

from deixis.datasets.files import parse_flag, parse_source_id, read_json
from deixis.datasets.parsing.records import AnnotationSource, ParsedAnnotations, Record, parse_text

_USED_FIELDS = ("question", "imageId", "answer", "types", "isBalanced")


def read_annotations(source: AnnotationSource) -> ParsedAnnotations:
    file = source.files[0]
    parsed = ParsedAnnotations("gqa", "ask")

    def add(item: tuple[str, dict[str, Any]]) -> None:
        key, entry = item
        record = Record(file, f"{entry['imageId']}.jpg", image_id=parse_source_id(entry["imageId"]))
        record.caption, record.question_id = (
            parse_text(entry["question"], "`question`"),
            parse_source_id(key),
        )
        record.answer = None if entry.get("answer") is None else str(entry["answer"])
        record.question_type = (entry.get("types") or {}).get("structural")
        record.is_balanced = parse_flag(entry["isBalanced"]) if "isBalanced" in entry else None
        parsed.records.append(record)

    questions = read_json(file, _keep_used_fields).items()
    parsed.parse_each(file, "question", ((item[0], item) for item in questions), add)
    return parsed


def _keep_used_fields(entry: dict[str, Any]) -> dict[str, Any]:
    """JSON object hook that drops unused fields, which would take gigabytes of memory."""
    return (
        {key: entry[key] for key in _USED_FIELDS if key in entry} if "imageId" in entry else entry
    )
