"""Statistical procedures on batch arrays, shared by the catalogue families. The last axis is the replicate."""
