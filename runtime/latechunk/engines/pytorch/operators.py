"""The fused operators: their weights, and the one reference form that their kernels must match.

`dtype` is the type of an operator's output activations.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from latechunk.engines.pytorch import nodes, reference_mixers
from latechunk.engines.pytorch.batch_metadata import BatchMetadata

ROTATION_SIZE = 64
GLU_GROUP = 8
"""Gate and up channels alternate in groups of this size, so one thread holds both of a pair."""

type Outputs = tuple[Tensor | None, ...]


class Operator(ABC):
    @abstractmethod
    def run_reference(self, *inputs: Any, **_: Any) -> Outputs: ...


@dataclass(frozen=True, eq=False)
class Norm:
    """Over each run of `len(weight)` channels: a whole row, or one head."""

    weight: Tensor
    kind: str
    epsilon: float

    def normalize(self, x: Tensor) -> Tensor:
        return nodes.apply_norm(x, self.weight, kind=self.kind, epsilon=self.epsilon)


@dataclass(frozen=True, eq=False)
class Rowwise(Operator):
    """Add, norm, bias, activation or gate, scale, and rotation with per-token int8 quantization.

    Each stage is optional. The outputs are the sum and the value after the bias, in fp32 and
    only if stored, then the result and its token scales.
    """

    dtype: torch.dtype
    norm: Norm | None = None
    bias: Tensor | None = None
    activation: str | None = None
    scale: Tensor | None = None
    rotation: Tensor | None = None
    stores_sum: bool = False
    stores_normalized: bool = False

    def run_reference(self, x: Tensor, addend: Tensor | None, gate: Tensor | None) -> Outputs:
        total, normalized, x = self.compute_stages(x, addend, gate)
        if self.rotation is None:
            return total, normalized, x.to(self.dtype), None
        padded = torch.nn.functional.pad(x, (0, -x.shape[1] % ROTATION_SIZE))
        blocks = padded.to(self.rotation.dtype).float().view(len(x), -1, ROTATION_SIZE)
        rotated = (blocks @ self.rotation.float()).flatten(1)[:, : x.shape[1]]
        token_scales = rotated.abs().amax(1).clamp(min=1e-30) / 127
        quantized = (rotated / token_scales[:, None]).round().to(torch.int8)
        return total, normalized, quantized, token_scales

    def compute_stages(
        self, x: Tensor, addend: Tensor | None, gate: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, Tensor]:
        """Return the two stored values, and the value before the rotation, in fp32."""
        x = x.float() if addend is None else x.float() + addend
        total = x if self.stores_sum else None
        if self.norm:
            x = self.norm.normalize(x)
        if self.bias is not None:
            x = x + self.bias
        normalized = x if self.stores_normalized else None
        if self.activation and gate is not None:
            x = x * nodes.apply_activation(gate, activation=self.activation)
        elif self.activation:
            x = nodes.apply_activation(x, activation=self.activation)
        if self.scale is not None:
            x = x * self.scale
        return total, normalized, x


@dataclass(frozen=True, eq=False)
class ScaledMatmul(Operator):
    """An int8 GEMM, its scales and bias, then `activation(x)` or `activation(gate) * up`."""

    dtype: torch.dtype
    weight: Tensor
    channel_scales: Tensor
    bias: Tensor | None = None
    activation: str | None = None
    gated: bool = False

    def allocate_output(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), len(self.weight) // (1 + self.gated), dtype=self.dtype)

    def run_reference(self, x: Tensor, token_scales: Tensor) -> Outputs:
        result = x.float() @ self.weight.float().T
        result.mul_(token_scales[:, None]).mul_(self.channel_scales)
        if self.bias is not None:
            result += self.bias
        if self.activation and self.gated:
            gate, up = result.view(len(x), -1, 2, GLU_GROUP).unbind(2)
            result = (nodes.apply_activation(gate, activation=self.activation) * up).flatten(1)
        elif self.activation:
            result = nodes.apply_activation(result, activation=self.activation)
        return (result.to(self.dtype),)


@dataclass(frozen=True, eq=False)
class CausalConvolution(Operator):
    """The convolutions of q, k and v, and the per-head RMSNorm of q and k, with one epsilon."""

    dtype: torch.dtype
    taps: tuple[Tensor, ...]
    q_norm: Norm
    k_norm: Norm

    def run_reference(self, q: Tensor, k: Tensor, v: Tensor, batch: BatchMetadata) -> Outputs:
        q, k, v = (
            nodes.apply_convolution(x, batch.positions, taps)
            for x, taps in zip((q, k, v), self.taps, strict=True)
        )
        return tuple(
            x.to(self.dtype) for x in (self.q_norm.normalize(q), self.k_norm.normalize(k), v)
        )


@dataclass(frozen=True, eq=False)
class NormRope(Operator):
    """RoPE of q and k, after a per-head RMSNorm of both, with one epsilon, or of neither."""

    dtype: torch.dtype
    head_dim: int
    q_tables: tuple[Tensor, ...]
    k_tables: tuple[Tensor, ...]
    q_norm: Norm | None = None
    k_norm: Norm | None = None

    def run_reference(self, q: Tensor, k: Tensor, batch: BatchMetadata) -> Outputs:
        return tuple(
            nodes.apply_rope(
                norm.normalize(x) if norm else x,
                batch.positions,
                *tables,
                heads=x.shape[1] // self.head_dim,
            ).to(self.dtype)
            for x, norm, tables in (
                (q, self.q_norm, self.q_tables),
                (k, self.k_norm, self.k_tables),
            )
        )


@dataclass(frozen=True, eq=False)
class DeltaGates(Operator):
    """From the residual stream. `weight` stacks both projections, times the norm's weight."""

    weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    epsilon: float

    def run_reference(self, x: Tensor) -> Outputs:
        normalized = torch.nn.functional.rms_norm(x.float(), x.shape[1:], eps=self.epsilon)
        decay, beta = (normalized @ self.weight.T).chunk(2, 1)
        return nodes.compute_delta_gates(decay, beta, self.a_log, self.dt_bias)


@dataclass(frozen=True, eq=False)
class GatedDeltaRule(Operator):
    key_dim: int

    def run_reference(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, batch: BatchMetadata
    ) -> Outputs:
        q, k, v = self.split_heads(q, k, v, decay)
        return (reference_mixers.run_delta_rule(q, k, v, decay, beta, batch).flatten(1),)

    def split_heads(self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor) -> list[Tensor]:
        return [*(x.view(len(x), -1, self.key_dim) for x in (q, k)), v.view(*decay.shape, -1)]


@dataclass(frozen=True, eq=False)
class Attention(Operator):
    """Bidirectional. `sliding_window` is a radius."""

    head_dim: int
    sliding_window: int | None = None

    def run_reference(self, q: Tensor, k: Tensor, v: Tensor, batch: BatchMetadata) -> Outputs:
        q, k, v = self.split_heads(q, k, v)
        return (reference_mixers.run_attention(q, k, v, batch, self.sliding_window).flatten(1),)

    def split_heads(self, *tensors: Tensor) -> list[Tensor]:
        return [x.view(len(x), -1, self.head_dim) for x in tensors]
