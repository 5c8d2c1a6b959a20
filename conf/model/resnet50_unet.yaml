# @package _global_
# Hidy 2023, section 4. Any timm feature encoder can take its place: model.encoder=NAME.
defaults:
  - override /stem: none
  - override /downsampling: maxpool
  - override /upsampling: transposed
  - override /lateral: concat
  - override /skip: none
model:
  encoder: resnet50
  channels: 16  # of the decoder's last level
