# Seconds on a laptop, on the digits that ship with the package. Its figure compares with no paper's.
data: {name: mnist-sample}
model: {activation: silu, latents: [20], init: glorot, center: true}
objective: {name: dreg, k: 2, kl_warmup: 0.3}
optimizer: {lr: 3.0e-3, schedule: linear}
train: {epochs: 30, batch_size: 100}
eval: {k: 1000, validation_k: 8}
