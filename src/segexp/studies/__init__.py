"""Expanding and validating a sweep, launching it and tracking its runs."""
