"""All that differs between CPU, CUDA, MPS and XLA."""
