"""SAM 2.1 with random weights, built by transformers."""

import torch


def create_reference(embed_dim=16, heads=1, windows=(8, 4, 14, 7), image_size=128):
    from transformers import Sam2Config, Sam2Model

    dims = [embed_dim * 2**stage for stage in range(4)]
    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": embed_dim,
        "embed_dim_per_stage": dims,
        "num_attention_heads_per_stage": [heads * 2**stage for stage in range(4)],
        "blocks_per_stage": [1, 2, 3, 1],
        "global_attention_blocks": [5],
        "window_size_per_stage": list(windows),
    }
    vision = {
        "backbone_config": backbone,
        "backbone_channel_list": dims[::-1],
        "backbone_feature_sizes": [[image_size // stride] * 2 for stride in (4, 8, 16)],
    }
    config = Sam2Config(vision_config=vision, prompt_encoder_config={"image_size": image_size})
    return randomize_weights(Sam2Model(config))


def randomize_weights(model):
    """The default initialization has zero biases and positions, which would hide errors."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        is_gain = "norm" in name and name.endswith("weight")
        std = tensor[0].numel() ** -0.5 if tensor.ndim > 1 and "positional" not in name else 0.2
        tensor.normal_(float(is_gain), std, generator=generator)
    frequencies = model.prompt_encoder.shared_embedding.positional_embedding
    model.shared_image_embedding.positional_embedding.copy_(frequencies)
    return model.eval()
