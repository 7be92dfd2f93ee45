"""`latechunk bench`: measure throughput, latency and memory."""
