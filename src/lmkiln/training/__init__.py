"""The one training loop, and what it needs: plan, budget, optimizer and checkpoints."""
