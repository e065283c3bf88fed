"""`lmkiln serve`: one thread answers HTTP and fills a queue, and the main thread runs the model on batches from it."""
