"""What a network can be trained to do. Each task gives `run` a module, data and results."""
