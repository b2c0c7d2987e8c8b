# Tables with missing values and mixed column types. The data decides the latents, the batch size and the epochs.
auto_size: true
model:
  likelihood: mixed
  network: residual
  activation: silu
  widths: [64]
  encoder_depth: 1
  decoder_depth: 2
  covariance: full
  prior: mixture
  components: 128
objective: {name: dreg, k: 10}
optimizer: {name: muon, lr: 2.0e-2, schedule: linear, weight_decay: 0.1}
train: {early_stopping: 0.5, precision: fp32}
eval: {k: 1000, validation_k: 32}
