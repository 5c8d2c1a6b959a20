# @package _global_
# Charmchi 2018, chapter 4. docs/charmchi-2018.md lists what the thesis leaves open.
defaults:
  - override /data: acdc
  - override /augment: none
  - override /init: glorot
  - override /model: charmchi_original
  - override /loss: dice
  - override /optim: charmchi
init:
  heads: scheme
data:
  classes: [lv]
  spacing_mm: native
  crop: 192
  patch_size: whole
  normalization: zscore
  batch_size: 16
  foreground_share: 0
  rare_share: 0
  class_share: 0
  context: 0
trainer:
  max_epochs: ${segexp.if:${model.uniform_layers},200,100}  # section 4.5.1
scoring:
  largest_component: false
  flips: false
  protocols: [pooled, slicewise, largest, largest_slicewise]
