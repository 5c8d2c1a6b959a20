name: muon
lr: 8e-3
weight_decay: 0.05
schedule: linear
warmup: 0.05
