"""Designs and methods for the analysis of variance and covariance."""
