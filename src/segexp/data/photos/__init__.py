"""Classified photographs, for pretraining."""
