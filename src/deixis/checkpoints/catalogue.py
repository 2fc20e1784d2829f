"""The published and the bundled checkpoints, by name. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

DEFAULT_CLOSED_SET = "detr-r50"
DEFAULT_OPEN_VOCABULARY = "llmdet-tiny"
DEFAULT_SEGMENTER = "sam2.1-tiny"
SEGMENTER_FAMILY = "sam2"

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"

_DETR_URL = "https://dl.fbaipublicfiles.com/detr"
_MDETR_URL = "https://zenodo.org/record/4721981/files"
_GROUNDING_DINO_URL = "https://github.com/IDEA-Research/GroundingDINO/releases/download"
DINO_DOWNLOAD_PAGE = "https://drive.google.com/drive/folders/1qD5m1NmK0kjE5hh-G17XUX751WsEG-h_"

_GROUNDING_TASKS = ("detect", "ground", "refer")
_SCENES_DESCRIPTION = "bundled; generated scenes only"


@dataclass(frozen=True)
class CatalogueEntry:
    """A model is bundled, on the Hub, at a URL, or downloaded manually as `file`."""

    name: str
    family: str
    tasks: tuple[str, ...]
    published: str  # the metric that its authors report
    hub: str | None = None
    url: str | None = None
    file: str | None = None  # the official file's name
    sha256: str | None = None  # a prefix of the digest
    dilated: bool = False
    bundled: bool = False


def _create_detr_entry(
    name: str, sha256: str, published: str, hub: str | None = None
) -> CatalogueEntry:
    file = f"{name}-{sha256}.pth"
    tasks = ("detect", "segment", "panoptic") if "panoptic" in name else ("detect",)
    return CatalogueEntry(
        name, "detr", tasks, published, hub, f"{_DETR_URL}/{file}", file, sha256, "dc5" in name
    )


def _create_dino_entry(name: str, file: str, box_ap: float) -> CatalogueEntry:
    return CatalogueEntry(
        f"dino-{name}", "dino", ("detect",), f"COCO {box_ap} AP", file=f"checkpoint{file}.pth"
    )


def _create_mdetr_entry(name: str, stem: str, published: str, *tasks: str) -> CatalogueEntry:
    file = f"{stem}_checkpoint.pth"
    url = f"{_MDETR_URL}/{file}"
    return CatalogueEntry(
        f"mdetr-{name}", "mdetr", _GROUNDING_TASKS + tasks, published, None, url, unquote(file)
    )


def _create_grounding_entry(
    name: str, published: str, hub: str | None = None, path: str = ""
) -> CatalogueEntry:
    url = f"{_GROUNDING_DINO_URL}/{path}" if path else None
    file = path.rpartition("/")[2] or None
    return CatalogueEntry(name, "grounding-dino", _GROUNDING_TASKS, published, hub, url, file)


def _create_mm_entry(name: str, repository: str, box_ap: float) -> CatalogueEntry:
    hub = f"openmmlab-community/mm_grounding_dino_{repository}"
    return _create_grounding_entry(f"mm-grounding-dino-{name}", f"COCO {box_ap} AP", hub)


def _create_sam_entry(size: str, score: float) -> CatalogueEntry:
    hub, published = f"facebook/sam2.1-hiera-{size}", f"SA-V test {score} J&F"
    return CatalogueEntry(f"sam2.1-{size}", SEGMENTER_FAMILY, ("segment",), published, hub)


_ENTRIES = [
    _create_detr_entry("detr-r50", "e632da11", "COCO 42.0 AP", hub="facebook/detr-resnet-50"),
    _create_detr_entry("detr-r50-dc5", "f0fb7ef5", "COCO 43.3 AP"),
    _create_detr_entry("detr-r101", "2c7b67e5", "COCO 43.5 AP"),
    _create_detr_entry("detr-r101-dc5", "a2e86def", "COCO 44.9 AP"),
    _create_detr_entry("detr-r50-panoptic", "00ce5173", "COCO 43.4 PQ"),
    _create_detr_entry("detr-r50-dc5-panoptic", "da08f1b1", "COCO 44.6 PQ"),
    _create_detr_entry("detr-r101-panoptic", "40021d53", "COCO 45.1 PQ"),
    _create_dino_entry("r50-4scale-12ep", "0011_4scale", 49.0),
    _create_dino_entry("r50-4scale-24ep", "0023_4scale", 50.4),
    _create_dino_entry("r50-4scale-36ep", "0033_4scale", 50.9),
    _create_dino_entry("r50-5scale-12ep", "0011_5scale", 49.4),
    _create_dino_entry("r50-5scale-24ep", "0022_5scale", 51.3),
    _create_dino_entry("r50-5scale-36ep", "0031_5scale", 51.2),
    _create_dino_entry("swinl-4scale-12ep", "0011_4scale_swin", 56.8),
    _create_dino_entry("swinl-4scale-36ep", "0029_4scale_swin", 58.0),
    _create_dino_entry("swinl-5scale-12ep", "0011_5scale_swin", 57.3),
    _create_dino_entry("swinl-5scale-36ep", "0027_5scale_swin", 58.5),
    _create_mdetr_entry("r101", "pretrained_resnet101", "Flickr30k 83.4 R@1"),
    _create_mdetr_entry("effb3", "pretrained_EB3", "Flickr30k 84.0 R@1"),
    _create_mdetr_entry("effb5", "pretrained_EB5", "Flickr30k 84.3 R@1"),
    _create_mdetr_entry(
        "flickr-merged-r101", "flickr_merged_resnet101", "Flickr30k merged 83.8 R@1"
    ),
    _create_mdetr_entry("refcoco-r101", "refcoco_resnet101", "RefCOCO 86.75 P@1"),
    _create_mdetr_entry("refcoco-effb3", "refcoco_EB3", "RefCOCO 87.51 P@1"),
    _create_mdetr_entry("refcoco+-r101", "refcoco%2B_resnet101", "RefCOCO+ 79.52 P@1"),
    _create_mdetr_entry("refcoco+-effb3", "refcoco%2B_EB3", "RefCOCO+ 81.13 P@1"),
    _create_mdetr_entry("refcocog-r101", "refcocog_resnet101", "RefCOCOg 81.64 P@1"),
    _create_mdetr_entry("refcocog-effb3", "refcocog_EB3", "RefCOCOg 83.35 P@1"),
    _create_mdetr_entry("phrasecut-r101", "phrasecut_resnet101", "PhraseCut 53.1 mIoU", "segment"),
    _create_mdetr_entry("phrasecut-effb3", "phrasecut_EB3", "PhraseCut 53.7 mIoU", "segment"),
    _create_mdetr_entry("gqa-r101", "gqa_resnet101", "GQA 61.99%", "ask"),
    _create_mdetr_entry("gqa-effb5", "gqa_EB5", "GQA 62.45%", "ask"),
    _create_mdetr_entry("clevr", "clevr", "CLEVR 99.7%", "ask"),
    _create_mdetr_entry("clevr-humans", "clevr_humans", "CLEVR-Humans 81.7%", "ask"),
    _create_mdetr_entry("lvis1", "lvis1", "LVIS 16.7 AP"),
    _create_mdetr_entry("lvis10", "lvis10", "LVIS 24.2 AP"),
    _create_mdetr_entry("lvis100", "lvis100", "LVIS 22.5 AP"),
    _create_grounding_entry("llmdet-tiny", "LVIS minival 44.7 AP", "iSEE-Laboratory/llmdet_tiny"),
    _create_grounding_entry("llmdet-base", "LVIS minival 48.3 AP", "iSEE-Laboratory/llmdet_base"),
    _create_grounding_entry("llmdet-large", "LVIS minival 51.1 AP", "iSEE-Laboratory/llmdet_large"),
    _create_grounding_entry(
        "grounding-dino-tiny", "COCO 48.4 AP", "IDEA-Research/grounding-dino-tiny"
    ),
    _create_grounding_entry(
        "grounding-dino-base", "COCO 56.7 AP", "IDEA-Research/grounding-dino-base"
    ),
    _create_grounding_entry(
        "grounding-dino-swint", "COCO 48.4 AP", path="v0.1.0-alpha/groundingdino_swint_ogc.pth"
    ),
    _create_grounding_entry(
        "grounding-dino-swinb", "COCO 56.7 AP", path="v0.1.0-alpha2/groundingdino_swinb_cogcoor.pth"
    ),
    _create_mm_entry("tiny", "tiny_o365v1_goldg_v3det", 50.6),
    _create_mm_entry("base", "base_o365v1_goldg_v3det", 52.5),
    _create_mm_entry("base-all", "base_all", 59.5),
    _create_mm_entry("large", "large_o365v2_oiv6_goldg", 53.0),
    _create_mm_entry("large-all", "large_all", 60.3),
    _create_sam_entry("tiny", 76.5),
    _create_sam_entry("small", 76.6),
    _create_sam_entry("base-plus", 78.2),
    _create_sam_entry("large", 79.5),
    CatalogueEntry(
        "grounding-dino-scenes",
        "grounding-dino",
        _GROUNDING_TASKS,
        _SCENES_DESCRIPTION,
        bundled=True,
    ),
    CatalogueEntry(
        "mdetr-scenes",
        "mdetr",
        (*_GROUNDING_TASKS, "segment", "ask"),
        _SCENES_DESCRIPTION,
        bundled=True,
    ),
]
CATALOGUE = {entry.name: entry for entry in _ENTRIES}

# The models to suggest when a model does not support a task.
SUGGESTED_MODELS_BY_TASK = {
    "detect": (DEFAULT_OPEN_VOCABULARY, DEFAULT_CLOSED_SET),
    "ground": (DEFAULT_OPEN_VOCABULARY, "mdetr-r101"),
    "refer": (DEFAULT_OPEN_VOCABULARY, "mdetr-refcocog-r101"),
    "ask": ("mdetr-gqa-r101", "mdetr-clevr"),
    "segment": ("detr-r50-panoptic", "mdetr-phrasecut-r101"),
    "panoptic": ("detr-r50-panoptic", "detr-r101-panoptic"),
}
