# @package _global_
# Charmchi 2018, Table 4.1.
defaults:
  - override /stem: none
  - override /downsampling: maxpool
  - override /upsampling: transposed
  - override /lateral: concat
  - override /skip: none
model:
  depth: 6
  channels: 32
  norm: none
  output: sigmoid
