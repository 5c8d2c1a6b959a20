question: Does max pooling beat strided convolutions?
axes:
  downsampling: [maxpool, avgpool, conv, conv_channel]
baseline:
  downsampling: maxpool
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
