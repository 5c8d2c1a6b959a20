"""The parts of statistics_simulation.py."""
