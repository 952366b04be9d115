"""Draw, evaluate and score blocks of replicates, and check a study before it runs."""
