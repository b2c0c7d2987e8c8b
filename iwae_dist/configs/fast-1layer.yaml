# The one-layer model of Burda et al., with a shorter recipe than theirs.
data: {name: mnist}
model: {network: mlp, activation: tanh, latents: [50], widths: [200], init: glorot, center: true}
objective: {name: dreg, k: 50, resample: 4, early_k: 5, early_share: 0.45, kl_warmup: 0.1}
optimizer: {name: muon, lr: 4.0e-3, schedule: linear, weight_decay: 0.01}
train: {epochs: 600, batch_size: 500}
eval: {validation_k: 50}
