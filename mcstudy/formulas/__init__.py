"""Regression and mixed models from a formula: parsing, layouts, sampling, true values and fits."""
