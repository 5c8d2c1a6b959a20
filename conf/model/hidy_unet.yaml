# @package _global_
# Hidy 2023, section 6.1: the original U-Net behind a 3x3 convolution to 64 channels.
defaults:
  - override /stem: conv
  - override /downsampling: maxpool
  - override /upsampling: transposed
  - override /lateral: concat
  - override /skip: none
model:
  depth: 5
  channels: 64
  norm: batch
