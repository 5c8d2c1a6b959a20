# @package _global_
# The default with a decoder as wide as its encoder, for long runs. A step costs a third more.
defaults:
  - unet
  - _self_
model:
  decoder: mirrored
