# Give init.weights=PRETRAIN_RUN.
question: How long must an encoder be pretrained to beat training from scratch?
axes:
  init: [he_fan_out, pretrained]
every_encoder: true
baseline:
  init: he_fan_out
budgets: [0.25, 1]
seeds: [0, 1, 2]
folds: [0, 1, 2, 3, 4]
