"""The roofline model: measure the CPU's peak rates, and derive a lower bound on latency."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from latechunk.bundle.manifest import Manifest
from latechunk.engines.onnx_runtime import create_cpu_session
from latechunk.utils.array_types import Array
from latechunk_bench.timing import measure_min_seconds
from latechunk_export.graph.builder import GraphBuilder
from latechunk_export.targets.cpu.linear import build_int8_matmul

_GEMM_SHAPES = [(2048, 768, 2304), (512, 4096, 4096)]
_READ_BYTES = 1 << 29
_SECONDS_PER_RATE = 0.25


def measure_cpu_rates(threads: int) -> dict[str, float]:
    """Return ONNX Runtime's peak rates on `threads` threads, in operations or bytes per second."""
    rng = np.random.default_rng(0)

    def measure_int8_gemm(m: int, k: int, n: int) -> float:
        matrix, scales = rng.integers(-64, 64, (k, n), np.int8), np.ones(n, "f")
        x = rng.integers(0, 256, (m, k), np.uint8)
        seconds = _time_graph(lambda g, x: build_int8_matmul(g, x, matrix, scales), x, threads)
        return 2 * m * k * n / seconds

    def measure_float_gemm(m: int, k: int, n: int) -> float:
        matrix = rng.standard_normal((k, n), np.float32)
        x = rng.standard_normal((m, k), np.float32)
        seconds = _time_graph(lambda g, x: g("MatMul", x, matrix), x, threads)
        return 2 * m * k * n / seconds

    read_input = np.ones((_READ_BYTES // 2**14, 2**12), np.float32)
    return {
        "int8": max(measure_int8_gemm(*shape) for shape in _GEMM_SHAPES),
        "float": max(measure_float_gemm(*shape) for shape in _GEMM_SHAPES),
        "read": _READ_BYTES / _time_graph(lambda g, x: g("ReduceMax", x, [1]), read_input, threads),
    }


def compute_roofline_seconds(
    manifest: Manifest, lengths: Sequence[int], rates: dict[str, float]
) -> float:
    """Return the minimum latency of a request with sequences of `lengths` tokens.

    That is the larger of its compute time and one read of the weights, at the peak `rates`.
    """
    cost_model, is_int8 = manifest.cost_model, manifest.precision == "int8"
    linear_seconds = (
        cost_model.count_linear_ops(sum(lengths)) / rates["int8" if is_int8 else "float"]
    )
    attention_ops = sum(map(cost_model.count_attention_ops, lengths))
    read_seconds = cost_model.linear_weight_count * (1 if is_int8 else 4) / rates["read"]
    return max(linear_seconds + attention_ops / rates["float"], read_seconds)


def _time_graph(
    build_graph: Callable[[GraphBuilder, ir.Value], ir.Value], x: Array, threads: int
) -> float:
    g = GraphBuilder()
    result = build_graph(g, g.add_input("x", ir.DataType.from_numpy(x.dtype), x.shape))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rate.onnx")
        g.save(path, [g.add_output("y", result, ir.DataType.FLOAT, [None, None])])
        session = create_cpu_session(path, threads)
    return measure_min_seconds(lambda: session.run(None, {"x": x}), 3, _SECONDS_PER_RATE)
