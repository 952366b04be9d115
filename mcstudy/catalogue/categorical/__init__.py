"""Designs and methods for proportions and contingency tables."""
