question: How many resolution levels are needed?
axes:
  model.depth: [2, 3, 4, 5]
baseline:
  model.depth: 4
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
