"""Using a finished model: generating and evaluating."""
