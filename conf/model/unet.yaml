# @package _global_
defaults:
  - override /stem: patch
  - override /lateral: add
  - override /upsampling: nearest
model:
  depth: 5
  channels: 32
  max_channels: 96
  decoder: slim
  deep_supervision: 2
