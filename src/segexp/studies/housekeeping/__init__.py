"""Coming back to studies: where they stand, and what can go. Imports no torch."""
