"""Compiled statistics of right-censored times in two groups."""
