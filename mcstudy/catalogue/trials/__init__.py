"""Controlled and crossover trials."""
