"""Format benchmark results, and compare two runs."""
