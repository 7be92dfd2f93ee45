"""The engine process, which the proxy in Triton's Python backend starts."""
