question: How many resolution levels are needed?
axes:
  model.depth: [3, 4, 5, 6]
baseline:
  model.depth: 5
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
