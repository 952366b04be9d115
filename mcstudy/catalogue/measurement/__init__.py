"""Reliability and validity of measurements."""
