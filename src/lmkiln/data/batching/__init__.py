"""The last stage of the data pipeline: puts prepared data in order, and cuts it into batches."""
