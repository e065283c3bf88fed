"""All that differs between CPU, CUDA and MPS."""
