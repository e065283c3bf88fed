"""The work between a model's matrix products, in plain torch and as fused CPU code."""
