"""The one training loop, and what it needs: the step, the optimizer, validation and checkpoints."""
