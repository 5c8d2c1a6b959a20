# @package _global_
# MONAI's SwinUNETR in 2D, with the initialisation that it has there.
defaults:
  - override /init: torch_default
model:
  architecture: swin_unetr
  channels: 24
