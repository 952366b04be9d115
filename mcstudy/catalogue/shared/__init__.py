"""Estimands, schemas, parameter types and true values that several catalogue families use."""
