"""Rank tests and other distribution-free methods, for the designs of the means and anova families."""
