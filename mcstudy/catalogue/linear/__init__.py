"""Correlation, multiple regression, moderation and mediation."""
