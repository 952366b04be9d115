"""Solve for the sample size, or another parameter, at which a measure of a method reaches a target."""
