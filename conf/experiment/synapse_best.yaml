# @package _global_
# Three times the default's arithmetic, with more neighbouring slices and more varied patches.
defaults:
  - override /data: synapse
  - override /augment: upright
  - override /model: unet_mirrored
data:
  context: 3
  context_mm: 5
  spacing_mm: 1.6
  patch_size: 160
trainer:
  max_epochs: 42
