"""Keeps prepared data under a hash of all that went into it."""
