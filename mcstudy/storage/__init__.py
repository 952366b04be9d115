"""Read and write a results directory: its manifest, its parts and the tables that are built from them."""
