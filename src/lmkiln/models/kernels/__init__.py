"""The work between a decoder's matrix products, in plain torch and as fused CPU code."""
