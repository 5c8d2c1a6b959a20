# Works on any U-Net. Under experiment=charmchi2018, give trainer.max_epochs for equal budgets.
question: How many of the first convolutions can be fixed uniform filters?
axes:
  model.uniform_layers: [0, 1, 2, 4, 6]
baseline:
  model.uniform_layers: 0
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
