# @package _global_
# Hidy 2023, sections 5 and 6.1. docs/hidy-2023.md lists what the paper leaves open.
defaults:
  - override /data: synapse
  - override /augment: hidy
  - override /model: hidy_unet
  - override /loss: hidy_dice_batch
  - override /optim: hidy_sgd
init:
  heads: scheme
data:
  train_patients: ${segexp.if:${segexp.equal:${data.name},synapse},12,null}  # other data keep all of theirs
  resize: 112
  patch_size: whole
  repeat_channels: 3
  batch_size: 24
  foreground_share: 0
  rare_share: 0
  class_share: 0
  context: 0
trainer:
  max_epochs: 150
scoring:
  largest_component: false
  flips: false
  protocols: [grid]
