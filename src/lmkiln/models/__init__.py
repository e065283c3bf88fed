"""Stock transformers models, with our own initialisation, forward pass and loss."""
