"""Moved to conventions/masks.py."""
