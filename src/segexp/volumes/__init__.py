"""An array with its geometry, and one small adapter for each file format."""
