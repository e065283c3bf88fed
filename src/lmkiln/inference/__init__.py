"""Holds a finished model, and finds the task that serves it."""
