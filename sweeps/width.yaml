question: Do more blocks per level help?
axes:
  model.width: [1, 2, 3, 4]
baseline:
  model.width: 1
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
