"""Bayesian methods, and the design for individual responders."""
