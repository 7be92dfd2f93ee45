"""Start, monitor and stop Triton and the HTTP API."""
