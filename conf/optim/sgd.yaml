name: sgd
lr: 0.1
weight_decay: 1e-4
schedule: poly
warmup: 0.05
