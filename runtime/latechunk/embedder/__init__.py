"""`Embedder`: preprocessing, scheduling and postprocessing in this process."""
