"""Metrics of outputs against their references. No torch here."""
