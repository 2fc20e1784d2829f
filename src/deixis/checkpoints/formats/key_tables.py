"""The native and the upstream key of every tensor in the official and the Hub layouts."""

from deixis.checkpoints.formats.keys import Layout, Rule, create_rules, prefix_rules
from deixis.networks.traits import FAMILIES, Family

_QKV = ("query", "key", "value")


def _map_joined_attention(native: str, upstream: str, norm: str) -> list[Rule]:
    projections = [Rule(part, "in_proj", index) for index, part in enumerate(_QKV)]
    inner = [*projections, Rule("output", "out_proj")]
    return [*prefix_rules(native, upstream, inner), Rule(f"{native}.norm", norm)]


def _map_attention(
    native: str, upstream: str, norm: str, names: tuple[str, ...] = _QKV
) -> list[Rule]:
    inner = create_rules(*zip(_QKV, names, strict=True), ("output", "out_proj"))
    return [*prefix_rules(native, upstream, inner), Rule(f"{native}.norm", norm)]


def _map_deformable_attention(native: str, upstream: str, norm: str) -> list[Rule]:
    inner = create_rules(
        ("offsets", "sampling_offsets"),
        ("weights", "attention_weights"),
        ("value", "value_proj"),
        ("output", "output_proj"),
    )
    return [*prefix_rules(native, upstream, inner), Rule(f"{native}.norm", norm)]


def _map_feed_forward(fc1: str, fc2: str, norm: str) -> list[Rule]:
    return prefix_rules(
        "feed_forward", "", create_rules(("expand", fc1), ("contract", fc2), ("norm", norm))
    )


def _map_conv(native: str, conv: str, norm: str) -> list[Rule]:
    return create_rules((native, conv), (f"{native}.norm", norm))


def _map_mlp(native: str, upstream: str) -> Rule:
    return Rule(f"{native}.*", f"{upstream}.layers.*")


# Backbones and the text encoder

_RESNET_BLOCK = [
    *(rule for i in range(3) for rule in _map_conv(f"convs.{i}", f"conv{i + 1}", f"bn{i + 1}")),
    *_map_conv("shortcut", "downsample.0", "downsample.1"),
]
RESNET = [
    *_map_conv("stem", "conv1", "bn1"),
    *(
        rule
        for i in range(4)
        for rule in prefix_rules(f"stages.{i}.*", f"layer{i + 1}.*", _RESNET_BLOCK)
    ),
]
_HUB_CONV = create_rules(("", "convolution"), ("norm", "normalization"))
HUB_RESNET = [
    *prefix_rules("stem", "embedder.embedder", _HUB_CONV),
    *prefix_rules("stages.*.*.convs.*", "encoder.stages.*.layers.*.layer.*", _HUB_CONV),
    *prefix_rules("stages.*.*.shortcut", "encoder.stages.*.layers.*.shortcut", _HUB_CONV),
]

_SQUEEZE = create_rules(("squeeze", "se.conv_reduce"), ("excite", "se.conv_expand"))
_SEPARABLE = [
    *_map_conv("depthwise", "conv_dw", "bn1"),
    *_SQUEEZE,
    *_map_conv("project", "conv_pw", "bn2"),
]
_INVERTED = [
    *_map_conv("expand", "conv_pw", "bn1"),
    *_map_conv("depthwise", "conv_dw", "bn2"),
    *_SQUEEZE,
    *_map_conv("project", "conv_pwl", "bn3"),
]
_EFFICIENTNET = [
    *_map_conv("stem", "conv_stem", "bn1"),
    *prefix_rules("stages.0.*", "blocks.0.*", _SEPARABLE),
    *(
        rule
        for i in range(1, 7)
        for rule in prefix_rules(f"stages.{i}.*", f"blocks.{i}.*", _INVERTED)
    ),
]

_MERGE = create_rules(("merge", "downsample.reduction"), ("merge_norm", "downsample.norm"))
_SWIN_BLOCK = [
    *(Rule(f"attention.{part}", "attn.qkv", index) for index, part in enumerate(_QKV)),
    *create_rules(
        ("attention.output", "attn.proj"),
        ("position_bias", "attn.relative_position_bias_table"),
        ("attention_norm", "norm1"),
        ("mlp_norm", "norm2"),
        ("expand", "mlp.fc1"),
        ("contract", "mlp.fc2"),
    ),
]
_SWIN = [
    *create_rules(("patches", "patch_embed.proj"), ("patch_norm", "patch_embed.norm")),
    *prefix_rules(
        "stages.*", "layers.*", [*prefix_rules("blocks.*", "blocks.*", _SWIN_BLOCK), *_MERGE]
    ),
    Rule("stages.*.output_norm", "norm*"),
]
_HUB_SELF_ATTENTION = [
    *(Rule(f"attention.{part}", f"attention.self.{part}") for part in _QKV),
    Rule("attention.output", "attention.output.dense"),
]
_HUB_SWIN_BLOCK = _HUB_SELF_ATTENTION + create_rules(
    ("position_bias", "attention.self.relative_position_bias_table"),
    ("attention_norm", "layernorm_before"),
    ("mlp_norm", "layernorm_after"),
    ("expand", "intermediate.dense"),
    ("contract", "output.dense"),
)
_HUB_SWIN = [
    *prefix_rules(
        "",
        "embeddings",
        create_rules(("patches", "patch_embeddings.projection"), ("patch_norm", "norm")),
    ),
    *prefix_rules(
        "stages.*",
        "encoder.layers.*",
        [*prefix_rules("blocks.*", "blocks.*", _HUB_SWIN_BLOCK), *_MERGE],
    ),
    *(Rule(f"stages.{i}.output_norm", f"hidden_states_norms.stage{i + 1}") for i in range(4)),
]

_BERT_LAYER = [
    *_HUB_SELF_ATTENTION,
    Rule("attention.norm", "attention.output.LayerNorm"),
    *_map_feed_forward("intermediate.dense", "output.dense", "output.LayerNorm"),
]
BERT = [
    *create_rules(
        ("words", "embeddings.word_embeddings.weight"),
        ("positions", "embeddings.position_embeddings.weight"),
        ("token_types", "embeddings.token_type_embeddings.weight"),
        ("norm", "embeddings.LayerNorm"),
    ),
    *prefix_rules("layers.*", "encoder.layer.*", _BERT_LAYER),
]

# DETR and MDETR

_MASK_HEAD = [
    *create_rules(("query", "bbox_attention.q_linear"), ("key", "bbox_attention.k_linear")),
    *(Rule(f"convs.{i}", f"mask_head.lay{i + 1}") for i in range(5)),
    *(Rule(f"norms.{i}", f"mask_head.gn{i + 1}") for i in range(5)),
    *(Rule(f"adapters.{i}", f"mask_head.adapter{i + 1}") for i in range(3)),
    Rule("output", "mask_head.out_lay"),
]
_ENCODER_LAYER = [
    *_map_joined_attention("attention", "self_attn", "norm1"),
    *_map_feed_forward("linear1", "linear2", "norm2"),
]


def _map_dense_transformer(cross_attention: str, cross_norm: str, last_norm: str) -> list[Rule]:
    decoder_layer = [
        *_map_joined_attention("attention", "self_attn", "norm1"),
        *_map_joined_attention("cross_attention", cross_attention, cross_norm),
        *_map_feed_forward("linear1", "linear2", last_norm),
    ]
    return [
        *prefix_rules("transformer.encoder.*", "transformer.encoder.layers.*", _ENCODER_LAYER),
        *prefix_rules("transformer.decoder.*", "transformer.decoder.layers.*", decoder_layer),
        *prefix_rules("mask_head", "", _MASK_HEAD),
        _map_mlp("box_head", "bbox_embed"),
        *create_rules(
            ("transformer.norm", "transformer.decoder.norm"),
            ("project", "input_proj"),
            ("object_queries", "query_embed.weight"),
            ("class_head", "class_embed"),
        ),
    ]


_MDETR = [
    *_map_dense_transformer("cross_attn_image", "norm3", "norm4"),
    *prefix_rules("text_encoder", "transformer.text_encoder", BERT),
    *create_rules(
        ("text_project", "transformer.resizer.fc"),
        ("text_norm", "transformer.resizer.layer_norm"),
        ("align_queries", "contrastive_align_projection_image"),
        ("align_tokens", "contrastive_align_projection_text"),
        ("referred_head", "isfinal_embed"),
        ("question_queries", "qa_embed.weight"),
    ),
]
# In the order of their queries.
GQA_HEADS = ("type", "obj", "rel", "attr", "cat", "global")
CLEVR_HEADS = ("type", "binary", "count", "attr")


def _map_answer_heads(names: tuple[str, ...]) -> list[Rule]:
    return [
        _map_mlp(f"answer_heads.{i}", "answer_reg_head")
        if name == "count"
        else Rule(f"answer_heads.{i}.0", f"answer_{name}_head")
        for i, name in enumerate(names)
    ]


_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_HUB_FEED_FORWARD = _map_feed_forward("fc1", "fc2", "final_layer_norm")
_HUB_DETR_LAYER = [
    *_map_attention("attention", "self_attn", "self_attn_layer_norm", _PROJECTIONS),
    *_map_attention("cross_attention", "encoder_attn", "encoder_attn_layer_norm", _PROJECTIONS),
    *_HUB_FEED_FORWARD,
]
_HUB_DETR = [
    *prefix_rules("transformer.encoder.*", "model.encoder.layers.*", _HUB_DETR_LAYER),
    *prefix_rules("transformer.decoder.*", "model.decoder.layers.*", _HUB_DETR_LAYER),
    *prefix_rules("mask_head", "", _MASK_HEAD),
    _map_mlp("box_head", "bbox_predictor"),
    *create_rules(
        ("transformer.norm", "model.decoder.layernorm"),
        ("project", "model.input_projection"),
        ("object_queries", "model.query_position_embeddings.weight"),
        ("class_head", "class_labels_classifier"),
    ),
]

# DINO and Grounding DINO


def _map_tied_heads(decoder: str) -> list[Rule]:
    """Each head is reachable from the top and from the decoder, and may be stored under either."""
    heads = [
        _map_mlp("decoder.box_heads.*", "bbox_embed.*"),
        Rule("class_heads.*", "class_embed.*"),
    ]
    return [*heads, *prefix_rules("", decoder, heads)]


_PYRAMID_LEVEL = create_rules(("pyramid.convs.*", "*.0"), ("pyramid.norms.*", "*.1"))
_DEFORMABLE_ENCODER_LAYER = [
    *_map_deformable_attention("attention", "self_attn", "norm1"),
    *_map_feed_forward("linear1", "linear2", "norm2"),
]
_DEFORMABLE_DECODER_LAYER = [
    *_map_joined_attention("attention", "self_attn", "norm2"),
    *_map_joined_attention("text_attention", "ca_text", "catext_norm"),
    *_map_deformable_attention("cross_attention", "cross_attn", "norm1"),
    *_map_feed_forward("linear1", "linear2", "norm3"),
]
_DEFORMABLE = [
    *prefix_rules("", "input_proj", _PYRAMID_LEVEL),
    *prefix_rules("encoder.*", "transformer.encoder.layers.*", _DEFORMABLE_ENCODER_LAYER),
    *prefix_rules("decoder.layers.*", "transformer.decoder.layers.*", _DEFORMABLE_DECODER_LAYER),
    *_map_tied_heads("transformer.decoder"),
    _map_mlp("decoder.position_head", "transformer.decoder.ref_point_head"),
    _map_mlp("query_selection.box_head", "transformer.enc_out_bbox_embed"),
    *create_rules(
        ("pyramid.level_embedding", "transformer.level_embed"),
        ("query_selection.project", "transformer.enc_output"),
        ("query_selection.norm", "transformer.enc_output_norm"),
        ("selection_class_head", "transformer.enc_out_class_embed"),
        ("decoder.content", "transformer.tgt_embed.weight"),
        ("decoder.norm", "transformer.decoder.norm"),
        ("denoising_labels", "label_enc.weight"),
    ),
]


def _map_fusion(image: str, text: str, scale: str) -> list[Rule]:
    return [
        rule
        for side, role, upstream in (("image", "query", image), ("text", "key", text))
        for rule in create_rules(
            (f"{side}_norm", f"layer_norm_{upstream}"),
            (f"{side}_{role}", f"attn.{upstream}_proj"),
            (f"{side}_value", f"attn.values_{upstream}_proj"),
            (f"{side}_output", f"attn.out_{upstream}_proj"),
            (f"{side}_scale", scale.format(upstream)),
        )
    ]


_GROUNDING_DINO = [
    *_DEFORMABLE,
    *prefix_rules("text_encoder", "bert", BERT),
    *prefix_rules(
        "fusion_layers.*", "transformer.encoder.fusion_layers.*", _map_fusion("v", "l", "gamma_{}")
    ),
    *prefix_rules("text_layers.*", "transformer.encoder.text_layers.*", _ENCODER_LAYER),
    Rule("text_project", "feat_map"),
]

_HUB_TEXT_LAYER = [
    *_map_attention("attention", "self_attn", "layer_norm_before"),
    *_map_feed_forward("fc1", "fc2", "layer_norm_after"),
]
_HUB_IMAGE_LAYER = [
    *_map_deformable_attention("attention", "self_attn", "self_attn_layer_norm"),
    *_HUB_FEED_FORWARD,
]
_HUB_ENHANCER_LAYER = [
    *prefix_rules("fusion_layers.*", "*.fusion_layer", _map_fusion("vision", "text", "{}_param")),
    *prefix_rules("text_layers.*", "*.text_enhancer_layer", _HUB_TEXT_LAYER),
    *prefix_rules("encoder.*", "*.deformable_layer", _HUB_IMAGE_LAYER),
]
_HUB_DECODER_LAYER = [
    *_map_attention("attention", "self_attn", "self_attn_layer_norm"),
    *_map_attention("text_attention", "encoder_attn_text", "encoder_attn_text_layer_norm"),
    *_map_deformable_attention("cross_attention", "encoder_attn", "encoder_attn_layer_norm"),
    *_HUB_FEED_FORWARD,
]
_HUB_GROUNDING_DINO = [
    *prefix_rules("text_encoder", "model.text_backbone", BERT),
    *prefix_rules("", "model.input_proj_vision", _PYRAMID_LEVEL),
    *prefix_rules("", "model.encoder.layers", _HUB_ENHANCER_LAYER),
    *prefix_rules("decoder.layers.*", "model.decoder.layers.*", _HUB_DECODER_LAYER),
    *_map_tied_heads("model.decoder"),
    _map_mlp("decoder.position_head", "model.decoder.reference_points_head"),
    _map_mlp("query_selection.box_head", "model.encoder_output_bbox_embed"),
    *create_rules(
        ("text_project", "model.text_projection"),
        ("pyramid.level_embedding", "model.level_embed"),
        ("query_selection.project", "model.enc_output"),
        ("query_selection.norm", "model.enc_output_norm"),
        ("selection_class_head", "model.encoder_output_class_embed"),
        ("decoder.content", "model.query_position_embeddings.weight"),
        ("decoder.norm", "model.decoder.layer_norm"),
    ),
]

_UNUSED_PATTERN = (
    r"\.(num_batches_tracked|position_ids|relative_position_index)$|\.pooler\.|swin\.layernorm"
)


def create_hub_layout(family: Family, backbone_kind: str) -> Layout:
    """The backbone is transformers' "swin" or "resnet", or the ResNet of "timm"."""
    backbone = {"swin": _HUB_SWIN, "resnet": HUB_RESNET, "timm": RESNET}[backbone_kind]
    backbone = prefix_rules("backbone", "model.backbone.conv_encoder.model", backbone)
    return Layout(
        backbone + (_HUB_GROUNDING_DINO if FAMILIES[family].reads_text else _HUB_DETR),
        _UNUSED_PATTERN,
    )


def find_layout(names: list[str]) -> tuple[Family, Layout] | None:
    """Return the family and the layout of a file with these normalized keys."""

    def has_key(part: str) -> bool:
        return any(part in name for name in names)

    if has_key("model.backbone.conv_encoder."):
        family: Family = "grounding-dino" if has_key("text_backbone.") else "detr"
        backbone_kind = (
            "swin" if has_key(".blocks.") else "resnet" if has_key(".stages.") else "timm"
        )
        return family, create_hub_layout(family, backbone_kind)
    if not has_key("backbone.0.") or not has_key("transformer.decoder.layers."):
        return None
    body = prefix_rules("", "body", _EFFICIENTNET if has_key(".conv_dw.") else RESNET)
    backbone = prefix_rules(
        "backbone", "backbone.0", body if has_key("backbone.0.body.") else _SWIN
    )
    if has_key(".fusion_layers."):
        return "grounding-dino", Layout(
            backbone + _GROUNDING_DINO, _UNUSED_PATTERN + r"|^label_enc\."
        )
    if has_key(".sampling_offsets."):
        return "dino", Layout(backbone + _DEFORMABLE, _UNUSED_PATTERN)
    if has_key(".cross_attn_image."):
        heads = _map_answer_heads(CLEVR_HEADS if has_key("answer_reg_head.") else GQA_HEADS)
        return "mdetr", Layout(backbone + _MDETR + heads, _UNUSED_PATTERN)
    return "detr", Layout(
        backbone + _map_dense_transformer("multihead_attn", "norm2", "norm3"), _UNUSED_PATTERN
    )
