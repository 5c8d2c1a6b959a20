# The paper omits the rate and its schedule. These are Swin-Unet's, whose protocol it follows.
name: sgd
lr: 0.05
momentum: 0.9
weight_decay: 1e-4
schedule: poly
