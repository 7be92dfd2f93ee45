"""An engine runs a bundle's graph on one device. Each engine's library is imported on first use."""

import re
from collections.abc import Sequence

from latechunk.bundle.loader import Bundle
from latechunk.core.requests import validate_range
from latechunk.engines import cuda_device
from latechunk.engines.base import Engine, is_out_of_memory
from latechunk.errors import LatechunkError, require_extra
from latechunk.utils.system import count_usable_cores

__all__ = ["Engine", "load_engines", "resolve_devices"]

# The device names that each target accepts, as a pattern and as text for an error message.
_TARGET_DEVICES = {
    "cpu": ("cpu", "'cpu'"),
    "cuda": (r"cuda(:\d+)?", "'cuda' or 'cuda:N'"),
    "cuda-w8a8": (r"cuda(:\d+)?|cpu", "'cuda', 'cuda:N' or 'cpu'"),
}
_MAX_THREADS = 4096


def load_engines(
    bundle: Bundle, device: str | Sequence[str] | None, threads: int | None
) -> list[Engine]:
    """Load `bundle` on each `device`, and run its canary, which also warms the engine up.

    The engines share `threads` equally. The default is the number of usable cores.
    """
    devices = resolve_devices(bundle, device)
    if threads is None:
        thread_count = count_usable_cores()
    else:
        thread_count = validate_range("threads", threads, 1, _MAX_THREADS)
    return [_load_engine(bundle, name, max(thread_count // len(devices), 1)) for name in devices]


def resolve_devices(bundle: Bundle, device: str | Sequence[str] | None) -> list[str]:
    """Expand `device` to one name per engine, and validate each against the target of `bundle`."""
    target = bundle.manifest.target
    if target not in _TARGET_DEVICES:
        raise LatechunkError(f"{bundle.directory} has unknown target={target!r}: upgrade latechunk")
    if not device or device in ("all", ["all"]):
        gpu_count = max(cuda_device.count_gpus(), 1) if device else 1
        return ["cpu"] if target == "cpu" else [f"cuda:{index}" for index in range(gpu_count)]
    names = list(device) if isinstance(device, list | tuple) else [device]
    pattern, choices = _TARGET_DEVICES[target]
    for name in names:
        if not re.fullmatch(pattern, str(name)):
            raise LatechunkError(
                f"device={name!r}: a bundle with the target {target!r} runs on {choices}"
            )
    return ["cuda:0" if name == "cuda" else str(name) for name in names]


def _load_engine(bundle: Bundle, device: str, threads: int) -> Engine:
    target = bundle.manifest.target
    engine_type: type[Engine]
    with require_extra("cpu,w8a8" if target == "cuda-w8a8" else target):
        if device != "cpu":
            cuda_device.validate_gpu(device, bundle.count_weight_bytes())
        if target == "cuda-w8a8":
            from latechunk.engines.pytorch.engine import TorchEngine as engine_type
        else:
            from latechunk.engines.onnx_runtime import OnnxEngine as engine_type
        try:
            engine = engine_type(bundle, device, threads)
            engine.check_canary()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise LatechunkError(
                f"{device} ran out of memory while loading {bundle.directory}. "
                + cuda_device.OUT_OF_MEMORY_ADVICE
            ) from error
    return engine
