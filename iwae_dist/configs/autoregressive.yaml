# Each pixel is also conditioned on its earlier neighbours. The KL warm-up keeps the latents in use.
auto_size: true
data: {name: mnist}
model:
  network: conv-decoder
  activation: silu
  latents: [28]
  widths: [160]
  channels: 16
  conv_depth: 1
  encoder_depth: 2
  decoder_depth: 3
  covariance: full
  context: true
  prior: mixture
  components: 256
  init: glorot
  center: true
objective: {name: dreg, k: 1, kl_warmup: 0.3}
optimizer: {name: muon, lr: 1.5e-2, schedule: linear, weight_decay: 0.1}
train: {epochs: 90, batch_size: 500, averaging: 0.2}
