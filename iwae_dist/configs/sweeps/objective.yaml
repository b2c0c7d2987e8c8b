# wandb sweep configs/sweeps/objective.yaml, then wandb agent SWEEP_ID. Each trial gets a run folder of its own.
program: iwae_dist
command: ["${interpreter}", "-m", "${program}", "train", "--config", "reference", "${args}"]
method: grid
metric: {name: validation_nll, goal: minimize}  # never the test figure
parameters:
  objective.name: {values: [iwae, dreg]}
  objective.k: {values: [1, 5, 50]}
  optimizer.lr: {values: [0.001, 0.003]}
