"""Runs that make weights for others to start from, and runs that start from them."""
