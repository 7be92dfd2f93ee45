"""Indexes of embedded files, and search over them."""
