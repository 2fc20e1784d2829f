"""Starting points for those with no published checkpoint: a new network on pre-trained parts."""

from dataclasses import asdict, replace
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor

from deixis.checkpoints import pretrained_components as parts
from deixis.checkpoints.checkpoint import Checkpoint, ModelMetadata
from deixis.checkpoints.formats.native_format import parse_architecture
from deixis.checkpoints.sources import open_checkpoint
from deixis.core.errors import TrainingError
from deixis.networks.architecture import Architecture
from deixis.nn.backbones.resnet import ResNetConfig
from deixis.nn.text import TextConfig
from deixis.training.data.sources import TrainingData
from deixis.training.recipe import Recipe

UNTRAINED = "untrained"
_DENSE = Architecture("detr")
# Half as deep as in the papers, which small data could not train. Their presets restore it.
_DEFORMABLE = Architecture(
    "dino",
    hidden=1024,
    encoder_layers=2,
    decoder_layers=3,
    queries=100,
    temperature=20,
    backbone_levels=3,
    levels=3,
)
NEW_NETWORKS = {
    "detr": _DENSE,
    "mdetr": replace(_DENSE, family="mdetr", logits=256, alignment_width=64),
    "dino": _DEFORMABLE,
    "grounding-dino": replace(_DEFORMABLE, family="grounding-dino", scaled_logits=True),
}
_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
_SMALL_TEXT = TextConfig(width=128, layers=2, heads=4, hidden=256, positions=258, token_types=1)


def create_new_network(family: str, recipe: Recipe, data: TrainingData) -> Checkpoint:
    """Its tensors are only those that pre-trained parts supply."""
    architecture, tokenizer = NEW_NETWORKS[family], None
    traits = architecture.traits
    tensors: dict[str, Tensor] = {}
    if traits.reads_text and not traits.is_deformable and not recipe.backbone:
        detector = open_checkpoint(recipe.detector or "detr-r50")
        if not detector.architecture.traits.has_no_object_class:
            raise TrainingError(f"MDETR can start from a DETR, and {detector.name} is not one.")
        architecture = replace(detector.architecture, family="mdetr", logits=256)
        architecture = replace(architecture, alignment_width=64)
        tensors = {k: x for k, x in detector.tensors.items() if not k.startswith("class_head")}
    elif recipe.detector:
        raise TrainingError("A detector is a starting point for -m mdetr, in place of a backbone.")
    elif recipe.backbone == UNTRAINED:
        small = ResNetConfig(depths=(1, 1, 1, 1), width=32, bottleneck=False)
        architecture = replace(architecture, backbone=small)
    else:
        backbone, tensors = parts.read_backbone(recipe.backbone or "resnet18")
        architecture = replace(architecture, backbone=backbone)

    if traits.text_encoder:
        if recipe.text_encoder == UNTRAINED:
            tokenizer = _build_word_tokenizer(data)
            text = replace(_SMALL_TEXT, vocabulary=tokenizer.get_vocab_size())
            text = replace(text, kind=traits.text_encoder)
        else:
            source = recipe.text_encoder or parts.TEXT_ENCODERS[family]
            text, text_tensors, tokenizer = parts.read_text_encoder(source, architecture.family)
            tensors |= text_tensors
        architecture = replace(architecture, text=text)
    elif recipe.text_encoder:
        raise TrainingError(f"{family} reads no text. Use -m grounding-dino or -m mdetr.")
    architecture = _apply_overrides(architecture, recipe.network)
    return Checkpoint(family, architecture, ModelMetadata(threshold=0.3), tensors, tokenizer)


def _apply_overrides(architecture: Architecture, overrides: dict[str, Any]) -> Architecture:
    fields = asdict(architecture)
    for name, value in overrides.items():
        old: Any = fields.get(name)
        if name == "family" or not isinstance(
            value, list | tuple if name == "without" else type(old)
        ):
            raise TrainingError(f"network has no setting {name!r} that accepts {value!r}.")
        fields[name] = old | value if isinstance(value, dict) else value
    try:
        return parse_architecture(fields)
    except (TypeError, KeyError) as error:
        raise TrainingError(f"The network's settings are malformed: {error}") from error


def _build_word_tokenizer(data: TrainingData) -> Tokenizer:
    """One token for each word of the training data."""
    texts = {".", *data.classes.values(), *(sample.caption or "" for sample in data.survey())}
    if any(source.dataset.is_generated for source in data.sources):
        from deixis.datasets.scenes import WORDS

        texts.update(WORDS)
    normalizer, splitter = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    pieces = (splitter.pre_tokenize_str(normalizer.normalize_str(text)) for text in texts)
    words = [*_SPECIAL_TOKENS, *sorted({word for text in pieces for word, _ in text})]
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    ends = [(token, vocabulary[token]) for token in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=ends)
    return tokenizer
