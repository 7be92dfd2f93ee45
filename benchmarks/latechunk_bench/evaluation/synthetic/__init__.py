"""A generated dataset whose queries need context. Its wording is model-written."""
