"""Triton kernels, for the places where torch.compile's own leave most of a GPU's speed unused."""
