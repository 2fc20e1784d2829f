# DETR's mask head, on a frozen detector (Carion et al., 2020).
masks: true
epochs: 25
decay_from: 0.6
batch_size: 16
rate: 0
head_rate: 0.0001
backbone_rate: 0
dropout: 0.1
ema: 0
size: 800
augmentation: paper
mask_stride: 1
frozen_stages: 1
warm_up: 0
decay: tenth
quality_targets: false
fitted_head: false
