"""Vectorised elementary functions, critical values and tail probabilities."""
