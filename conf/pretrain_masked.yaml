# The network groups are those of config.yaml, so that both verbs build the same encoder.
defaults:
  - masked_defaults
  - _self_
  - data: phantom
  - augment: default
  - init: he_fan_out
  - block: plain
  - downsampling: maxpool
  - upsampling: transposed
  - skip: none
  - lateral: concat
  - stem: none
  - model: unet
  - optim: muon
  - callbacks: none
  - trainer: single
  - logger: wandb

data:
  context: auto
