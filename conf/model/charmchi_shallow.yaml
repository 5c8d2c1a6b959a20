# @package _global_
# Charmchi 2018, section 3.1: the original without its three lowest levels.
defaults:
  - charmchi_original
  - _self_
model:
  depth: 3
