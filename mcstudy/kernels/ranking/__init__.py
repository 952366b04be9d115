"""Sorting, ranks and rank statistics within each replicate."""
