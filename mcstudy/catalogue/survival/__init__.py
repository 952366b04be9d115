"""Trials with a time-to-event outcome."""
