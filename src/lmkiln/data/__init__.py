"""Read, clean, tokenize, store and order text. Nothing here imports torch."""
