# @package _global_
# Hidy 2023, section 6.3: resnet50_unet with an attention gate on each lateral signal.
defaults:
  - override /stem: none
  - override /downsampling: maxpool
  - override /upsampling: transposed
  - override /lateral: attention
  - override /skip: none
model:
  encoder: resnet50
  channels: 16  # of the decoder's last level
