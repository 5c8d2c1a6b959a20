# Later entries win. A value that no file sets has the plain default in segexp/specs.
#
# So that the command line always wins, a model or an experiment picks the options of other groups,
# and sets a value directly only if no group's option sets it.
defaults:
  - train_defaults
  - _self_
  - data: phantom
  - augment: default
  - init: auto
  - block: plain
  - downsampling: maxpool
  - upsampling: transposed
  - skip: none
  - lateral: concat
  - stem: none
  - model: unet
  - loss: dice_ce
  - optim: muon
  - callbacks: none
  - trainer: single
  - logger: wandb
  - experiment: null
  - override hydra/sweeper: study
  - override hydra/launcher: local

init:
  heads: prior
data:
  foreground_share: 0.85
  context: auto
