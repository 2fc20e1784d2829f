# DETR on COCO (Carion et al., 2020).
epochs: 300
decay_from: 0.6667
batch_size: 64
rate: 0.0001
head_rate: 0.0001
backbone_rate: 0.00001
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
dense_targets: false
