question: What is lost with fewer training patients?
axes:
  data.fraction: [0.1, 0.25, 0.5, 1.0]
baseline:
  data.fraction: 1.0
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
