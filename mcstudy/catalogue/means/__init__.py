"""Designs and methods for the means and SDs of one sample, paired samples and two groups."""
