"""Mirroring runs to loggers, and all that concerns W&B."""
