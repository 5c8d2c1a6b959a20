name: muon
lr: 0.012
weight_decay: 0.05
schedule: linear
warmup: 0.05
