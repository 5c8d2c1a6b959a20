"""Settling what a network's input and output are, from the training labels."""
