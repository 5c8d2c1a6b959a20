question: How should the encoder's features reach the decoder?
axes:
  lateral: [concat, add, attention, none]
baseline:
  lateral: concat
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
