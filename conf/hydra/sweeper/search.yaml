# Bayesian search for the best validation Dice. For random search: hydra/sweeper/sampler=random
defaults:
  - optuna
direction: maximize
n_trials: 20
n_jobs: 2  # trials at a time
max_failure_rate: 0.5
sampler:
  seed: 0
