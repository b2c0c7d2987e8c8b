# The default: a deep, narrow residual model that trains in minutes. Every choice was made on validation data.
auto_size: true
data: {name: mnist}
model:
  network: residual
  activation: silu
  latents: [32]
  widths: [160]
  encoder_depth: 3
  decoder_depth: 6
  covariance: full
  prior: mixture
  components: 1024
  init: glorot
  center: true
objective: {name: dreg, k: 2}
optimizer: {name: muon, lr: 1.5e-2, schedule: linear, weight_decay: 0.1}
train: {epochs: 84, batch_size: 500, averaging: 0.2}
