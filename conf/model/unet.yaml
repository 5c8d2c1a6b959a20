# @package _global_
defaults:
  - override /stem: patch
  - override /lateral: add
  - override /upsampling: nearest
model:
  depth: 4
  channels: 32
  max_channels: 128
