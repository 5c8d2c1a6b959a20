"""The typed, validated config. Imports no torch."""
