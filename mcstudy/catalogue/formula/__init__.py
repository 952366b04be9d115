"""Regression and mixed models from a formula."""
