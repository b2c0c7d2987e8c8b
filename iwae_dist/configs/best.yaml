# The best likelihood of the presets: `autoregressive` with more convolutions, and a larger k at the end.
auto_size: true
data: {name: mnist}
model:
  network: conv
  activation: silu
  latents: [32]
  widths: [160]
  channels: 32
  conv_depth: 3
  encoder_depth: 2
  decoder_depth: 3
  covariance: full
  context: true
  prior: mixture
  components: 256
  init: glorot
  center: true
objective: {name: dreg, k: 8, resample: 2, early_k: 1, early_share: 0.9, kl_warmup: 0.3}
optimizer: {name: muon, lr: 1.5e-2, schedule: linear, weight_decay: 0.1}
train: {epochs: 120, batch_size: 500, averaging: 0.2}
eval: {validation_k: 8}
