name: adamw
lr: 4e-3
weight_decay: 0.05
schedule: linear
warmup: 0.05
hold: 0.3
