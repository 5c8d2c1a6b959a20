# segexp/specs/sweep.py describes these.
_target_: hydra_plugins.segexp_plugins.LocalLauncher
runs_per_device: null
runs_per_process: 1
cores: null
