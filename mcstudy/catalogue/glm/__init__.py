"""Generalized linear models for binary and count outcomes."""
