"""Moved to `segexp.data.planning.components`."""

from segexp.data.planning.components import keep_largest_component, keep_structures

__all__ = ["keep_largest_component", "keep_structures"]
