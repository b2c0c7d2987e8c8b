# The one-layer model of Burda et al. with a short, plain recipe: the yardstick for tests and benchmarks.
data: {name: mnist}
model: {network: mlp, activation: tanh, latents: [50], widths: [200]}
objective: {name: iwae, k: 5}
optimizer: {name: adam, lr: 1.0e-3, schedule: constant}
train: {epochs: 50, batch_size: 250}
