"""The third stage of the data pipeline: cleans, holds out, tokenizes and stores the records."""
