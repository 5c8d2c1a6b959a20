"""Training an encoder alone, and giving its weights to a U-Net."""
