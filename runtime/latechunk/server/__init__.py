"""Serve bundles on Triton: the engine process, the HTTP API and the launcher."""
