"""Predictions and references in, score tables out."""
