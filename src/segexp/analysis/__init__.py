"""What a trained network learned: gradient flow, spectra and filters."""
