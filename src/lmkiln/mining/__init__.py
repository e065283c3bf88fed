"""Finds paraphrase pairs in plain text."""
