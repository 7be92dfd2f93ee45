"""`Client` and `AsyncClient`: gRPC connections, load balancing and retries."""
