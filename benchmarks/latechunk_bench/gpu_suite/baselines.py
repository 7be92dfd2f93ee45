"""bf16 and FP8 baselines, built from the parts that GPU inference servers use. They are not vLLM.

They have merged projections on cuBLAS or CUTLASS, a bf16 residual stream, norms and activations
from `torch.compile`, and CUDA graphs. Attention, the delta rule and their inputs run on the
engine's own choice of kernels. The weights are the bundle's, dequantized and rotated back.
"""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latechunk.engines.pytorch import nodes
from latechunk.engines.pytorch.batch_metadata import create_probe_inputs
from latechunk.engines.pytorch.engine import TorchEngine
from latechunk.engines.pytorch.graph_executor import OperatorRunner
from latechunk.engines.pytorch.operators import GLU_GROUP, Operator, Outputs, Rowwise, ScaledMatmul

PRECISIONS = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


class _Linear(NamedTuple):
    weight: Tensor
    channel_scales: Tensor | None
    bias: Tensor | None


class _PreActivation(NamedTuple):
    """A GEMM's output, whose activation is fused into the next row-wise kernel."""

    values: Tensor
    activation: str
    gated: bool


def create_baseline(engine: TorchEngine, precision: str) -> TorchEngine:
    """Return an engine that runs the graph of `engine` with GEMMs in `precision`."""
    baseline = copy.copy(engine)
    with torch.inference_mode():
        operators = _BaselineOperators(engine, PRECISIONS[precision])
    baseline.plans = {
        size_class: partial(operators.run, plan) for size_class, plan in engine.plans.items()
    }
    if engine.device != "cpu":
        # torch.compile tunes its kernels for the first size that it sees, so that is a large one.
        baseline.run(create_probe_inputs([512] * 32, engine.executor.vocab_size))
        baseline.capture_graphs()
    return baseline


class _BaselineOperators:
    def __init__(self, engine: TorchEngine, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._linears: dict[Operator, _Linear] = {}
        self._apply_rowwise = _apply_rowwise
        if engine.device != "cpu":
            torch._dynamo.config.recompile_limit = 64
            self._apply_rowwise = torch.compile(_apply_rowwise, fullgraph=True, dynamic=False)
        producers = {x: step.operation for step in engine.executor.steps for x in step.outputs}
        for step in engine.executor.steps:
            op, producer = step.operation, producers.get(step.inputs[0])
            rotation = producer.rotation if isinstance(producer, Rowwise) else None
            if isinstance(op, ScaledMatmul) and rotation is not None:
                self._linears[op] = self._convert_weights(op, rotation)

    def run(self, plan: OperatorRunner, op: Operator, inputs: list[Any]) -> Outputs:
        if isinstance(op, ScaledMatmul):
            return self._multiply(op, *inputs)
        if not isinstance(op, Rowwise):
            return plan(op, inputs)
        x, addend, gate = inputs
        x, activation, gated = x if isinstance(x, _PreActivation) else (x, None, False)
        for tensor in (x, addend, gate):
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return self._apply_rowwise(op, x, addend, gate, activation, gated, self._dtype)

    def _multiply(self, op: ScaledMatmul, x: Tensor, token_scales: Tensor | None) -> tuple[Any]:
        weight, channel_scales, bias = self._linears[op]
        if token_scales is None or channel_scales is None:
            y = torch.nn.functional.linear(x, weight, bias)
        elif x.is_cpu:  # the CPU's FP8 GEMM takes no scale for each row
            y = x.float() @ weight.float().T * token_scales * channel_scales
            y = (y if bias is None else y + bias).bfloat16()
        else:
            y = torch._scaled_mm(
                *(x, weight.T, token_scales, channel_scales, bias),
                out_dtype=torch.bfloat16,
                use_fast_accum=True,
            )
        return (_PreActivation(y, op.activation, op.gated) if op.activation else y,)

    def _convert_weights(self, op: ScaledMatmul, rotation: Tensor) -> _Linear:
        weight = op.weight * op.channel_scales[:, None]
        weight = (weight.view(-1, len(rotation)) @ rotation.float().T).view(weight.shape)
        bias = None if op.bias is None else op.bias.bfloat16()
        if op.gated:  # all gate channels, and then all up channels
            order = torch.arange(len(weight)).view(-1, 2, GLU_GROUP).transpose(0, 1).flatten()
            weight, bias = weight[order], None if bias is None else bias[order]
        values, scales = _cast_rows(weight, self._dtype)
        return _Linear(values, None if scales is None else scales.T, bias)


def _apply_rowwise(
    op: Rowwise,
    x: Tensor,
    addend: Tensor | None,
    gate: Tensor | None,
    input_activation: str | None,
    input_is_gated: bool,
    matmul_dtype: torch.dtype,
) -> Outputs:
    if input_activation and input_is_gated:
        input_gate, up = x.chunk(2, 1)
        x = nodes.apply_activation(input_gate, activation=input_activation) * up
    elif input_activation:
        x = nodes.apply_activation(x, activation=input_activation)
    *stored, x = op.compute_stages(x, addend, gate)
    result = (x.to(op.dtype), None) if op.rotation is None else _cast_rows(x, matmul_dtype)
    return *(None if tensor is None else tensor.bfloat16() for tensor in stored), *result


def _cast_rows(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """FP8 takes a scale for each row."""
    if dtype == torch.bfloat16:
        return x.bfloat16(), None
    scales = x.abs().amax(1, keepdim=True).clamp(min=1e-12) / _FP8_MAX
    return (x / scales).to(dtype), scales
