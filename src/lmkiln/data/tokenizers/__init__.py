"""The second stage of the data pipeline: trains, loads and extends tokenizers."""
