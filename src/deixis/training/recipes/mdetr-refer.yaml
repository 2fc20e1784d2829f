# MDETR's fine-tuning for referring expressions (Kamath et al., 2021).
epochs: 5
decay_from: 0.6
batch_size: 8
rate: 0.00005
head_rate: 0.00005
backbone_rate: 0.00001
text_rate: 0.00001
dropout: 0.1
ema: 0.9998
size: 800
augmentation: paper
mask_stride: 1
frozen_stages: 1
warm_up: 0
decay: tenth
quality_targets: false
fitted_head: false
