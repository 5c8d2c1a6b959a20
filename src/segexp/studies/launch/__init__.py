"""Carrying out a study's runs, on this machine or on SLURM."""
