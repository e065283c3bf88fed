"""What the ranks of a run know of each other, and how they share numbers and weights."""
