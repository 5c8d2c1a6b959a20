_target_: hydra_plugins.segexp_plugins.StudySweeper
files: []  # set by sweeps=NAME
arguments: []  # tune=, budgets=, seed=auto and the like, which are no options of a run
dry_run: false  # set by --dry-run
