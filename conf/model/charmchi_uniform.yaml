# @package _global_
# Charmchi 2018, section 3.2: the original with 1/9 in every cell of its first four convolutions.
defaults:
  - charmchi_original
  - _self_
model:
  uniform_layers: 4
  uniform_weight: literal
