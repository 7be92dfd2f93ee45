"""Batch the sequences of all callers by token budget, and run them on the engines."""
