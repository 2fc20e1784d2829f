# The third stage of the bundled MDETR, mostly on questions. See recipes/scenes.py.
masks: true
augmentation: none
size: 96
mask_stride: 2
steps: 1500
batch_size: 32
frozen_stages: 0
optimizer: muon
rate: 0.0004
backbone_rate: 0.0004
text_rate: 0.0004
weight_decay: 0.05
clip: 1
warm_up: 0.02
decay_from: 0.2
loss_weights: {answer: 6, referred: 2, mask_focal: 4, mask_dice: 4}
validations: 1
validation_samples: 100
