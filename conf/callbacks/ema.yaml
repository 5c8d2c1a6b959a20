# The weights that are scored are a moving average of those that train.
name: ema
options:
  decay: 0.99
