"""The coarse operators, and a builder for ONNX graphs."""
