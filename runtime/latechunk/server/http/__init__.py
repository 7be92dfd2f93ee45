"""The HTTP API. It is a gRPC client of Triton."""
