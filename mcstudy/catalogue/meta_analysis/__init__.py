"""Meta-analysis, and other combinations of independent studies."""
