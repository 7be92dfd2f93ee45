"""The engine of the `cuda-w8a8` target. It maps a graph's nodes, and knows no model."""
