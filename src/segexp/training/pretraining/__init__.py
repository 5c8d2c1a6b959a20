"""Training an encoder as an image classifier."""
