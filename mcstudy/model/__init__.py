"""The types with which designs, estimands and methods are written. No module here knows a particular design."""
