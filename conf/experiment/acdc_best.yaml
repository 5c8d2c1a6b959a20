# @package _global_
# Five times the default's arithmetic: finer pixels, any orientation, and flips at test time.
defaults:
  - override /data: acdc
  - override /augment: strong
  - override /model: unet_mirrored
data:
  spacing_mm: 1.25
  patch_size: 128
  batch_size: 16
trainer:
  max_epochs: 84
scoring:
  flips: true
