# The first stage of the bundled MDETR for generated scenes, from nothing. See recipes/scenes.py.
backbone: untrained
text_encoder: untrained
network:
  backbone: {depths: [1, 1, 1, 1], width: 24, dilated: true}
  text: {width: 128, layers: 2, heads: 4, hidden: 256}
  width: 128
  heads: 4
  hidden: 256
  encoder_layers: 4
  decoder_layers: 3
  queries: 12
  logits: 48
  alignment_width: 32
  temperature: 20
  adds_positions: true
size: 96
augmentation: none
masks: false
steps: 8000
batch_size: 32
optimizer: muon
rate: 0.001
weight_decay: 0.05
clip: 1
warm_up: 0.02
decay_from: 0.6
loss_weights: {answer: 4, referred: 2}
validations: 8
validation_samples: 100
