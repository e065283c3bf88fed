"""Forward passes and losses. The fast ones use a stock model's parameters, and are tested against it."""
