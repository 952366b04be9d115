"""Validation of a study file or dict, and its expansion into cells."""
