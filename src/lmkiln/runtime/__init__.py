"""Code that a cluster calls by name, long after it was submitted."""
