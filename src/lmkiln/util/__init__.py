"""Plumbing that knows nothing of language models: errors, events, files, the machine and users' own code."""
