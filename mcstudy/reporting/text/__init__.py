"""Describe results in sentences."""
