"""From the command line to typed specs, and from results to the terminal."""
