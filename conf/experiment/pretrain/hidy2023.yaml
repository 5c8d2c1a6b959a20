# @package _global_
# Hidy 2023, Figure 2. The paper gives the encoder and the 300 epochs; the rest is the usual for
# ImageNet, at the size that the encoder will later see.
defaults:
  - override /model: hidy_unet
  - override /optim: sgd
data:
  size: 112
  batch_size: 256
  smallest_crop: 0.08
label_smoothing: 0
trainer:
  max_epochs: 300
