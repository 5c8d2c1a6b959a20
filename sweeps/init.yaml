question: Does the initialisation matter?
axes:
  # The last one joins in when init.weights is given.
  init: [he_fan_out, he_fan_in, he_uniform, glorot, orthogonal, torch_default, pretrained]
baseline:
  init: he_fan_out
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
