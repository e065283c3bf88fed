"""The work between a model's matmuls, in plain torch, as fused CPU code and in Triton."""
