question: Does a stem before the first block help?
axes:
  stem: [none, conv, patch]
baseline:
  stem: none
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
