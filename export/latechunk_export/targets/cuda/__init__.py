"""The `cuda` target: the coarse operators as ONNX Runtime's CUDA kernels."""

from latechunk_export.targets.cuda.lowering import CudaLowering

__all__ = ["CudaLowering"]
