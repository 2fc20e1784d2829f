# MDETR's pre-training (Kamath et al., 2021).
epochs: 40
decay_from: 0.875
batch_size: 64
rate: 0.0001
head_rate: 0.0001
backbone_rate: 0.00001
text_rate: 0.00005
dropout: 0.1
ema: 0.9998
size: 800
augmentation: paper
mask_stride: 1
frozen_stages: 1
warm_up: 0.01
decay: tenth
quality_targets: false
fitted_head: false
