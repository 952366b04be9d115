"""Render results, notices and progress in a terminal."""
