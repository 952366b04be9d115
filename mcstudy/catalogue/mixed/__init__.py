"""Linear mixed models for clustered data."""
