# Burda et al. (arXiv:1509.00519): the one-layer model and its 3,280-epoch recipe.
data: {name: mnist, validation: 400}
model: {network: mlp, activation: tanh, latents: [50], widths: [200], init: glorot}
objective: {name: iwae, k: 50}
optimizer: {name: adam, lr: 1.0e-3, schedule: stages, beta1: 0.99, eps: 1.0e-4}
train: {epochs: 3280, batch_size: 20}
