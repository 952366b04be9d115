"""Linear, generalised linear and mixed models, fitted to a block of replicates at once."""
