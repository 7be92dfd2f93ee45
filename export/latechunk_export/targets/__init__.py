"""One lowering of the coarse operators for each target."""

from latechunk_export.targets.base import Lowering
from latechunk_export.targets.cpu import CpuLowering
from latechunk_export.targets.cuda import CudaLowering
from latechunk_export.targets.w8a8 import W8a8Lowering

__all__ = ["TARGETS", "CpuLowering", "Lowering"]

TARGETS: dict[str, type[Lowering]] = {
    "cpu": CpuLowering,
    "cuda": CudaLowering,
    "cuda-w8a8": W8a8Lowering,
}
