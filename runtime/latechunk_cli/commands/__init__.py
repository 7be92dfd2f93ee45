"""One module per command. The docstring of its function is the text of `--help`."""
