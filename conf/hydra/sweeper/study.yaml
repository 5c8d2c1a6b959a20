_target_: hydra_plugins.segexp_plugins.StudySweeper
files: []  # set by sweeps=NAME
dry_run: false  # set by --dry-run
