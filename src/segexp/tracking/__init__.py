"""Mirroring runs to W&B."""
