name: projection
