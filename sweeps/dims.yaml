# The networks' steps differ in cost, so each takes as many as the same arithmetic buys.
question: Does it help to see across slices?
axes:
  dims:
    2d: {model: unet, data.context: 0}
    neighbours: {model: unet, data.context: auto}
    3d: {model: unet3d}
baseline:
  dims: 2d
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
fixed:
  trainer.max_pflop: 0.1
