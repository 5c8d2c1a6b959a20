question: Does a skip around each block help, and does its kind matter?
axes:
  skip: [none, zero_pad, repeat, projection]
baseline:
  skip: none
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
