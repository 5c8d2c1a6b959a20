# @package _global_
# Over three times the default's arithmetic: finer pixels, any orientation, and flips at test time.
defaults:
  - override /data: acdc
  - override /augment: strong
data:
  spacing_mm: 1.25
  patch_size: 128
trainer:
  max_epochs: 80
scoring:
  flips: true
