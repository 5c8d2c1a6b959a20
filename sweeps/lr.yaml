# Multiples of the optimiser's own rate, so that this suits any optim= or experiment=.
# Cross it with another sweep, as in sweeps=skip,lr, or with an axis on the command line.
question: Is the learning rate right?
factors:
  optim.lr: [0.25, 0.5, 1, 2, 4]
baseline:
  optim.lr_factor: 1
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
