out: conv
seed: 0
init: null
notes: ''
data:
  name: mnist
  root: null
  mirror: null
  path: /tmp/format-1/bits.npy
  test_path: null
  binarize: dynamic
  validation: 1000
  device_gb: 2.0
model:
  network: conv
  activation: gelu
  latents:
  - 2
  widths:
  - 4
  encoder_depth: 1
  decoder_depth: 1
  channels: 6
  conv_depth: 1
  prior: normal
  components: 128
  likelihood: bernoulli
  init: torch
  center: false
objective:
  name: iwae
  k: 3
  m: 1
  beta: 0.5
  alpha: 0.5
  kl_warmup: 0.0
  resample: 0
  early_share: 0.0
  early_k: 1
optimizer:
  name: adam
  lr: 0.02
  schedule: constant
  beta1: 0.9
  eps: 1.0e-08
  weight_decay: 0.0
train:
  epochs: 3
  batch_size: 8
  precision: fp32
  compile: auto
eval:
  k: 20
  validation_k: 4
checkpoint:
  every_seconds: 120.0
  keep: 3
wandb:
  mode: disabled
  project: iwae-dist
  entity: null
