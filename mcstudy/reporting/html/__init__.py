"""Render results as HTML."""
