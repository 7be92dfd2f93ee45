"""One module for each architecture, written over the coarse operators."""
