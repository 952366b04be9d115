"""Descriptive and sufficient statistics for a block of replicates."""
