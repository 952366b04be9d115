"""Accumulate a method's results into mergeable tallies, and derive performance measures from the tallies."""
