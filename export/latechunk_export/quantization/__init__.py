"""int8 weight quantization, and the ONNX external data files that store it."""
