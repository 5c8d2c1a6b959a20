"""Overlap, surface, pixel and cardiac measures: arrays in, numbers out."""
