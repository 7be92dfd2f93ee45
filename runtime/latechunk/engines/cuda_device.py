"""Query the GPUs that are visible to this process.

The CUDA driver API applies CUDA_VISIBLE_DEVICES, CUDA_DEVICE_ORDER and MIG as the engines do,
which NVML does not. Only the GPU extras install its bindings, so they are imported on use.
"""

from dataclasses import dataclass
from typing import Any

from latechunk.errors import LatechunkError

OUT_OF_MEMORY_ADVICE = (
    "Free some memory, choose a larger device, or export with --precision int8 and a lower "
    "--min-cosine."
)

_MIN_CUDA_VERSION = 13
_MIN_COMPUTE_CAPABILITY = (8, 0)  # FlashAttention and bfloat16
_WORKSPACE_BYTES = 2**30
_MAX_NAME_BYTES = 256


@dataclass(frozen=True)
class GpuInfo:
    name: str
    capability: tuple[int, ...]
    free_bytes: int
    total_bytes: int


def count_gpus() -> int:
    """Return the number of visible GPUs, which is 0 without a driver or `cuda-bindings`."""
    try:
        return int(_unwrap_result(_load_driver().cuDeviceGetCount()))
    except (LatechunkError, ModuleNotFoundError):
        return 0


def get_gpu_info(device: str) -> GpuInfo:
    """Return the name, compute capability and memory of `device`, such as `cuda:0`."""
    driver = _load_driver()
    index, gpu_count = int(device.partition(":")[2]), _unwrap_result(driver.cuDeviceGetCount())
    if index >= gpu_count:
        raise LatechunkError(f"device={device!r} does not exist: {gpu_count} GPUs are visible")
    handle = _unwrap_result(driver.cuDeviceGet(index))
    name = _unwrap_result(driver.cuDeviceGetName(_MAX_NAME_BYTES, handle)).partition(b"\0")[0]
    capability = tuple(
        _unwrap_result(driver.cuDeviceGetAttribute(attribute, handle))
        for attribute in (
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    # The engines use the primary context too, so it stays retained.
    _unwrap_result(driver.cuCtxPushCurrent(_unwrap_result(driver.cuDevicePrimaryCtxRetain(handle))))
    try:
        free_bytes, total_bytes = _unwrap_result(driver.cuMemGetInfo())
    finally:
        driver.cuCtxPopCurrent()
    return GpuInfo(name.decode(), capability, free_bytes, total_bytes)


def validate_gpu(device: str, weight_bytes: int) -> None:
    """Raise `LatechunkError` if a model of `weight_bytes` cannot be loaded on `device`."""
    gpu = get_gpu_info(device)
    cuda_version = _unwrap_result(_load_driver().cuDriverGetVersion()) // 1000
    if cuda_version < _MIN_CUDA_VERSION:
        raise LatechunkError(
            f"the NVIDIA driver supports CUDA {cuda_version}, and CUDA {_MIN_CUDA_VERSION} is "
            "required: install driver 580 or later"
        )
    if gpu.capability < _MIN_COMPUTE_CAPABILITY:
        actual, required = ("{}.{}".format(*c) for c in (gpu.capability, _MIN_COMPUTE_CAPABILITY))
        raise LatechunkError(
            f"{device} ({gpu.name}) has compute capability {actual}, and {required} is required: "
            "use an Ampere GPU or later, or export with --target cpu"
        )
    if gpu.free_bytes < (required_bytes := weight_bytes + _WORKSPACE_BYTES):
        raise LatechunkError(
            f"{device} ({gpu.name}) has {gpu.free_bytes / 1e9:.1f} GB free, and the model requires "
            f"at least {required_bytes / 1e9:.1f} GB. {OUT_OF_MEMORY_ADVICE}"
        )


def _load_driver() -> Any:
    from cuda.bindings import driver

    try:
        result = driver.cuInit(0)
    except RuntimeError as error:
        raise LatechunkError(
            "the NVIDIA driver (libcuda.so.1) is missing or outdated. Install driver 580 or later, "
            "give the container access to its GPUs, or export with --target cpu."
        ) from error
    _unwrap_result(result)
    return driver


def _unwrap_result(result: tuple[Any, ...]) -> Any:
    """Return the outputs of a driver call, whose `result` starts with a `CUresult` status."""
    status, *outputs = result
    if status:
        raise LatechunkError(
            f"the NVIDIA driver returned {status.name} ({status.value}). Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES."
        )
    return outputs[0] if len(outputs) == 1 else outputs
