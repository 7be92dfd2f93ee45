"""Checks each candidate kernel against its reference form on the device, and keeps the fastest."""

import hashlib
import json
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs
import torch
import triton
import triton.testing
from torch import Tensor

from latechunk.engines.base import is_out_of_memory
from latechunk.engines.pytorch.batch_metadata import BatchMetadata, create_probe_inputs
from latechunk.engines.pytorch.graph_executor import GraphExecutor
from latechunk.engines.pytorch.kernels.candidates import Kernel, list_kernels
from latechunk.engines.pytorch.kernels.common import get_capability
from latechunk.engines.pytorch.operators import (
    Attention,
    GatedDeltaRule,
    Operator,
    Outputs,
    Rowwise,
)
from latechunk.engines.pytorch.size_classes import INTERPRETED, SizeClass
from latechunk.errors import LatechunkError
from latechunk.utils.system import count_usable_cores

MAX_ROW_ERROR = 0.02
"""Relative L2 error of the worst row. Rounding to bfloat16 gives less, and a fault far more."""

REFERENCE = Kernel("reference", lambda op, *inputs: op.run_reference(*inputs))

_MAX_COMPILE_THREADS = 8
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class KernelPlan:
    """The kernel for each fused operator of a graph, in one size class."""

    kernels: dict[Operator, Kernel]

    def __call__(self, op: Operator, inputs: list[Any]) -> Outputs:
        return self.kernels[op].run(op, *inputs)

    @property
    def is_capturable(self) -> bool:
        """The reference mixers read sequence boundaries on the host, which a CUDA graph freezes."""
        return not any(
            kernel is REFERENCE and isinstance(op, Attention | GatedDeltaRule)
            for op, kernel in self.kernels.items()
        )


@dataclass(frozen=True)
class _Case:
    """An operator with real inputs, which stands for all operators of the same signature."""

    op: Operator
    inputs: list[Any]
    expected: Outputs


class KernelSelector:
    def __init__(self, executor: GraphExecutor, device: torch.device) -> None:
        self._executor, self._device = executor, device
        self._cache_path = _get_cache_path(device)
        self.timings: dict[str, dict[str, float]] = {}
        """Milliseconds by case and kernel, for the kernels that passed their check."""
        with suppress(OSError, ValueError):
            self.timings = json.loads(self._cache_path.read_bytes())

    def select_kernels(self, size_class: SizeClass) -> KernelPlan:
        keys, cases = self._collect_cases(size_class)
        candidates = {
            key: list_kernels(
                case.op, case.inputs, size_class.row_count, get_capability(self._device)
            )
            for key, case in cases.items()
        }
        # A new candidate, such as a library that was installed since, changes the key.
        cache_keys = {
            key: f"{key} among {', '.join(kernel.name for kernel in kernels)}"
            for key, kernels in candidates.items()
        }
        untimed = [key for key in cases if cache_keys[key] not in self.timings]
        if untimed and size_class is not INTERPRETED:
            self._compile_kernels([(cases[k], kernel) for k in untimed for kernel in candidates[k]])
            for key in untimed:
                self.timings[cache_keys[key]] = _time_kernels(key, cases[key], candidates[key])
            self._save_timings()
        chosen = {
            key: _choose_kernel(key, case, candidates[key], self.timings.get(cache_keys[key], {}))
            for key, case in cases.items()
        }
        names = ", ".join(sorted({kernel.name for kernel in chosen.values()}))
        _logger.info("%s, %s: using %s", self._device, size_class.name, names)
        return KernelPlan({op: chosen[key] for op, key in keys.items()})

    def _collect_cases(self, size_class: SizeClass) -> tuple[dict[Operator, str], dict[str, _Case]]:
        """Run the probe batch on the reference forms. A repeated signature reuses its outputs."""
        keys: dict[Operator, str] = {}
        cases: dict[str, _Case] = {}

        def record_case(op: Operator, inputs: list[Any]) -> Outputs:
            key = keys[op] = f"{size_class.name}: {_describe(op)} on {_describe_inputs(inputs)}"
            if key not in cases:
                cases[key] = _Case(op, inputs, op.run_reference(*inputs))
            return cases[key].expected

        inputs = create_probe_inputs(list(size_class.probe_lengths), self._executor.vocab_size)
        batch = BatchMetadata.from_inputs(inputs, size_class.static_shape)
        self._executor.encode(batch.copy_to(self._device), record_case)
        return keys, cases

    def _compile_kernels(self, launches: list[tuple[_Case, Kernel]]) -> None:
        """A first launch compiles. Libraries are left out, since they time their own kernels."""

        def launch_kernel(case: _Case, kernel: Kernel) -> None:
            with torch.cuda.device(case.inputs[0].get_device()), torch.inference_mode():
                kernel.run(case.op, *case.inputs)

        # An error recurs in the kernel's check, which reports it.
        with ThreadPoolExecutor(min(count_usable_cores(), _MAX_COMPILE_THREADS)) as pool:
            for case, kernel in launches:
                if not kernel.is_library:
                    pool.submit(launch_kernel, case, kernel)

    def _save_timings(self) -> None:
        with suppress(OSError):  # a read-only cache costs only the time to measure again
            self._cache_path.parent.mkdir(parents=True, exist_ok=True)
            self._cache_path.write_text(json.dumps(self.timings, indent=1))


def require_compiler() -> None:
    """Raise if Triton cannot build its launcher, with which every kernel would fail its check."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise LatechunkError(
            f"Triton cannot compile kernels: {cause}. It needs a C compiler, Python's headers "
            "and a writable TRITON_CACHE_DIR."
        ) from error


def measure_error(op: Operator, actual: Outputs, expected: Outputs) -> float:
    """Return the largest relative L2 error of any row of any output. NaN counts as infinity."""
    errors = []
    for x, y in zip(_dequantize(op, actual), _dequantize(op, expected), strict=True):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return math.inf
        norms = y.float().norm(dim=1)
        error = (x.float() - y.float()).norm(dim=1) / norms.clamp(min=norms.median() / 16 + 1e-30)
        errors.append(error.nan_to_num(math.inf, math.inf).max().item())
    return float(max(errors))


def _dequantize(op: Operator, outputs: Outputs) -> list[Tensor]:
    tensors = [x for x in outputs if x is not None]
    if isinstance(op, Rowwise) and op.rotation is not None:
        *stored, quantized, token_scales = tensors
        return [*stored, quantized * token_scales[:, None]]
    return tensors


def _check_kernel(key: str, case: _Case, kernel: Kernel) -> bool:
    try:
        error = measure_error(case.op, kernel.run(case.op, *case.inputs), case.expected)
    except Exception as failure:
        if is_out_of_memory(failure):
            raise
        _logger.warning("%s: not using %s, which raised %r", key, kernel.name, failure)
        return False
    if error > MAX_ROW_ERROR:
        _logger.warning(
            "%s: not using %s, whose error %.3g exceeds %g", key, kernel.name, error, MAX_ROW_ERROR
        )
    return error <= MAX_ROW_ERROR


def _time_kernels(key: str, case: _Case, kernels: list[Kernel]) -> dict[str, float]:
    passed = (kernel for kernel in kernels if _check_kernel(key, case, kernel))
    return {kernel.name: _measure_milliseconds(case, kernel) for kernel in passed}


def _measure_milliseconds(case: _Case, kernel: Kernel) -> float:
    """`do_bench` flushes the L2 cache, as the other layers' weights do in a real pass."""
    run = partial(kernel.run, case.op, *case.inputs)
    return round(float(triton.testing.do_bench(run, warmup=1, rep=8, return_mode="median")), 4)


def _choose_kernel(
    key: str, case: _Case, kernels: list[Kernel], timings: dict[str, float]
) -> Kernel:
    """Return the fastest kernel that passes its check now, whatever the cache says."""
    for kernel in sorted(kernels, key=lambda kernel: timings.get(kernel.name, math.inf)):
        if _check_kernel(key, case, kernel):
            _logger.debug("%s: using %s; milliseconds: %s", key, kernel.name, timings)
            return kernel
    _logger.warning("%s: no kernel is usable, so the slow reference form runs", key)
    return REFERENCE


def _describe(value: Any) -> str:
    """Return an operator's signature: its settings, and its weights' shapes."""
    if isinstance(value, Tensor):
        return "x".join(map(str, value.shape))
    if isinstance(value, tuple):
        return f"({', '.join(map(_describe, value))})"
    if is_dataclass(value):
        settings = ((field.name, getattr(value, field.name)) for field in fields(value))
        shown = (
            f"{name}={_describe(x)}" for name, x in settings if x is not None and x is not False
        )
        return f"{type(value).__name__}({', '.join(shown)})"
    return f"{value:g}" if isinstance(value, float) else str(value).removeprefix("torch.")


def _describe_inputs(inputs: list[Any]) -> str:
    """Triton specializes on each tensor's type, and on the alignment of its rows."""
    return ", ".join(
        f"{_describe(x.dtype)}[{x.shape[-1]}/{x.stride(0)}+{x.data_ptr() % 16}]"
        if isinstance(x, Tensor)
        else "-"
        for x in inputs
    )


def _get_cache_path(device: torch.device) -> Path:
    """The name covers all that can change a timing, except the candidates' names."""
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    digest = hashlib.sha256(f"{gpu} {torch.__version__} {triton.__version__}".encode())
    for path in sorted((Path(__file__).parent / "kernels").glob("*.py")):
        digest.update(path.read_bytes())
    return platformdirs.user_cache_path("latechunk") / "kernels" / f"{digest.hexdigest()[:16]}.json"
