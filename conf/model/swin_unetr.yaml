# @package _global_
# MONAI's SwinUNETR, with the initialisation that it has there.
defaults:
  - override /init: torch_default
model:
  architecture: swin_unetr
  channels: 24
