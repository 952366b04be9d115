"""Numerical integration and summaries of posterior distributions."""
