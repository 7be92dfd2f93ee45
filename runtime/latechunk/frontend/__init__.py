"""The caller's side of `Embedder` and `Client`: split inputs, batch requests, collect outputs."""
