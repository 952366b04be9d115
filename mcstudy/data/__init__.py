"""Export simulated samples, analyse real data, and summarise replicates from other software."""
