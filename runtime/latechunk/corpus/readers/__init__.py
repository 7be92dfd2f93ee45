"""Read documents from text files and tables."""
