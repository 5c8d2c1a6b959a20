# Nodes, tasks and GPUs follow from trainer.num_nodes and trainer.devices.
defaults:
  - submitit_slurm
name: segexp
timeout_min: 240
max_num_timeout: 20  # a run that meets the time limit is saved and requeued
stderr_to_stdout: true
