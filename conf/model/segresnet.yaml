# @package _global_
# MONAI's SegResNet, with the initialisation that it has there.
defaults:
  - override /init: torch_default
model:
  architecture: segresnet
  channels: 32
