"""Trials with dropout, and multiple imputation."""
