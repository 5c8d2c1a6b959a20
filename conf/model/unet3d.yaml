# @package _global_
# The same U-Net on blocks of slices. Each level's kernel and stride follow from the plan.
defaults:
  - unet_mirrored
  - _self_
model:
  flat_levels: 1
data:
  spatial_dims: 3
  context: 0
