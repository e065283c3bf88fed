"""Processes: a supervisor that imports no torch, and the worker that it watches."""
