"""Lightning modules, losses, optimisers, callbacks and W&B."""
