"""Signatures of common exports that have no reader, so that errors can name them."""

import re
from pathlib import Path

from deixis.datasets.files import find_json_keys, read_head_and_tail

# A JSON file has the first format of which it has all the keys of one set.
_JSON_KEYS = {
    "Hugging Face ImageFolder metadata": ["file_name objects"],
    "Create ML JSON": ["image coordinates label", "imagefilename coordinates"],
    "VGG Image Annotator (VIA) JSON": ["shape_attributes", "_via_settings", "vid xy av"],
    "Datumaro JSON": ["items label_id", "dm_format_version"],
    "Supervisely JSON": ["classTitle"],
    "Labelbox JSON": ["data_row projects", "featureId schemaId"],
    "V7 Darwin JSON": ["schema_ref item", "bounding_box slot_names"],
    "BDD100K (Scalabel) JSON": ["box2d category", "poly2d category"],
    "Cityscapes polygon JSON": ["imgHeight imgWidth objects"],
    "VoTT JSON": ["asset regions", "assets regions"],
    "Segment Anything (SA-1B) JSON": ["predicted_iou stability_score"],
    "CrowdHuman ODGT": ["gtboxes"],
    "Vertex AI JSONL": ["imageGcsUri"],
    "PaliGemma or Florence-2 JSONL": ["image prefix suffix"],
}
_NUMBER = r"-?[\d.]+"
# Name, file suffixes, and a pattern to search for in the file.
_PATTERNS = [
    ("SageMaker Ground Truth manifest", ".json .jsonl .manifest", r'"source-ref"\s*:'),
    ("GeoJSON", ".json .geojson", r'"type"\s*:\s*"FeatureCollection"'),
    ("dlib imglab XML", ".xml", r"<dataset>[\s\S]{0,2000}<image file="),
    ("Open Images CSV", ".csv", r"\AImageID,.*LabelName"),
    ("VGG Image Annotator (VIA) CSV", ".csv", r"\A.*region_shape_attributes"),
    ("RetinaNet CSV", ".csv", rf"\A[^,\n]+(,{_NUMBER}){{4}},[^,\n]+\r?\n"),
    ("CSV", ".csv .tsv", r"(?i)\A.*(x_?min|x_?1|box|rle|encodedpixels|label|class)"),
    ("DOTA", ".txt", rf"(?m)^({_NUMBER} ){{8}}[A-Za-z][\w-]* [012]\r?$"),
    ("KITTI", ".txt", rf"\A[A-Za-z]\w*( {_NUMBER}){{14,15}}\s"),
    ("MOT Challenge", ".txt", rf"\A[1-9]\d*, ?-?\d+(, ?{_NUMBER}){{7,8}}\r?\n"),
    ("VisDrone", ".txt", r"\A\d+(,\d+){7},?\r?\n"),
    ("Keras YOLO (one line per image)", ".txt", r"\A\S+\.\w+ \d+(,\d+){4}\s"),
    ("WIDER FACE", ".txt", r"\A\S+\.jpg\r?\n\d+\r?\n\d+( \d+){9}"),
    ("TFRecord", ".tfrecord .tfrecords .record", ""),
    ("Parquet", ".parquet", ""),
    ("Arrow", ".arrow", ""),
    ("MATLAB", ".mat", ""),
]
_COCO_KEYS = {"image_id", "category_id"}


def detect_unsupported_format(file: Path) -> str | None:
    """Return the name of the file's format if it is known and has no reader."""
    suffix = file.suffix.lower()
    patterns = [(name, regex) for name, suffixes, regex in _PATTERNS if suffix in suffixes.split()]
    is_json = suffix in (".json", ".jsonl", ".ndjson", ".odgt")
    text = read_head_and_tail(file) if patterns or is_json else ""
    if is_json and not (keys := find_json_keys(text)) >= _COCO_KEYS:
        for name, key_sets in _JSON_KEYS.items():
            if any(keys.issuperset(key_set.split()) for key_set in key_sets):
                return name
    return next((name for name, regex in patterns if re.search(regex, text[:4096])), None)
