"""The `cpu` target: the coarse operators as ONNX Runtime's fastest CPU kernels."""

from latechunk_export.targets.cpu.lowering import CpuLowering

__all__ = ["CpuLowering"]
