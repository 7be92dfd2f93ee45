"""Startup checks for configurations that work, but are probably unintended."""

import ctypes
import shutil
from collections.abc import Iterator

from latechunk.bundle.manifest import Manifest

_MIN_SHARED_MEMORY_BYTES = 1e9  # the largest request and its response


def list_warnings(manifest: Manifest) -> Iterator[str]:
    """Yield the warnings for serving the bundle with `manifest` on this machine."""
    if manifest.target == "cpu" and _has_gpu():
        yield (
            "this bundle runs on the CPU, and leaves the GPU idle. Export with --target cuda-w8a8 "
            "or --target cuda to use it."
        )
    if (free_bytes := shutil.disk_usage("/dev/shm").free) < _MIN_SHARED_MEMORY_BYTES:
        yield (
            f"requests and responses use /dev/shm, which has {free_bytes / 1e6:,.0f} MB free. "
            f"The largest need {_MIN_SHARED_MEMORY_BYTES / 1e6:,.0f} MB: raise the container's "
            "--shm-size."
        )


def _has_gpu() -> bool:
    """Ask the driver directly: a `cpu` install, for which this matters, has no `cuda-bindings`."""
    try:
        driver, gpu_count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        has_failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpu_count))
    except (AttributeError, OSError):
        return False
    return not has_failed and gpu_count.value > 0
