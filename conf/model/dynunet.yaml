# @package _global_
# MONAI's DynUNet (nnU-Net's network), with the initialisation that it has there.
defaults:
  - override /init: he_fan_in
model:
  architecture: dynunet
  depth: 5
  channels: 32
  max_channels: 512
