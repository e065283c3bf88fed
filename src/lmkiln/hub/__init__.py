"""Finds models and tokenizers by name, and downloads those on the Hugging Face Hub."""
