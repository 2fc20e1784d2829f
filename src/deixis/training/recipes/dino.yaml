# DINO on COCO, 12 epochs (Zhang et al., 2022).
network: {hidden: 2048, encoder_layers: 6, decoder_layers: 6, queries: 900, levels: 4}
epochs: 12
decay_from: 0.9167
batch_size: 16
rate: 0.0001
head_rate: 0.0001
backbone_rate: 0.00001
denoising: 100
box_noise: 1.0
ema: 0
size: 800
augmentation: paper
mask_stride: 1
frozen_stages: 1
warm_up: 0
decay: tenth
quality_targets: false
fitted_head: false
