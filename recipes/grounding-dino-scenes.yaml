# The bundled Grounding DINO for generated scenes, from nothing. See recipes/scenes.py.
backbone: untrained
text_encoder: untrained
network:
  backbone: {depths: [1, 1, 1, 1], width: 24}
  text: {width: 64, layers: 2, heads: 2, hidden: 128}
  width: 128
  heads: 4
  hidden: 256
  encoder_layers: 2
  decoder_layers: 3
  queries: 24
  levels: 3
size: 144
augmentation: none
steps: 1500
batch_size: 16
optimizer: muon
rate: 0.001
weight_decay: 0.05
clip: 1
warm_up: 0.02
denoising: 16
validations: 3
validation_samples: 100
