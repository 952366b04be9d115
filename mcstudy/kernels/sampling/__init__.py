"""Counter-based random number generation, with an independent stream per replicate."""
