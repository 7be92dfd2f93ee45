"""The coarse operators. An architecture is written over them, and a target lowers them.

Every value is a float matrix with one row per token of a packed batch, and heads concatenated along
the columns. No operator mixes tokens across a sequence boundary.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

from onnx_ir import Value

from latechunk.core.vectors import Head
from latechunk.utils.array_types import FloatArray
from latechunk.utils.serialization import Key
from latechunk_export.checkpoint import Weight
from latechunk_export.graph.rope import RopeConfig

Activation = Literal["gelu", "sigmoid", "silu"]


@dataclass(frozen=True)
class Norm:
    kind: Literal["layer", "rms"]
    weight: FloatArray
    epsilon: float


@dataclass(frozen=True)
class Heads:
    """Head counts and size. If the counts differ, consecutive heads share one head, as in GQA.

    In Gated DeltaNet, `num_heads` counts query and key heads, and `num_kv_heads` value heads.
    """

    num_heads: Annotated[int, Key("query")]
    num_kv_heads: Annotated[int, Key("value")]
    head_dim: Annotated[int, Key("size")]


class Operators(Protocol):
    def embed(self, table: Weight) -> Value:
        """Look up each token id in `table`."""

    def embed_positions(self, table: FloatArray) -> Value:
        """Look up each token's position within its sequence in `table`."""

    def add(self, left: Value, right: Value) -> Value: ...

    def bias(self, x: Value, row: FloatArray) -> Value: ...

    def activate(self, x: Value, activation: Literal["gelu"]) -> Value: ...

    def gate(self, x: Value, gate: Value, activation: Activation) -> Value:
        """Compute `x * activation(gate)`."""

    def norm(self, x: Value, norm: Norm, num_heads: int = 1) -> Value:
        """Normalize each of the `num_heads` heads of `x` separately."""

    def linear(
        self, x: Value, *weights: Weight, norm: Norm | None = None, keep_fp32: bool = False
    ) -> list[Value]:
        """Compute `norm(x) @ weight.T` per weight. `keep_fp32` forces fp32 at any precision."""

    def mlp(
        self, x: Value, norm: Norm, gate: Weight, up: Weight, down: Weight, activation: Activation
    ) -> Value:
        """Compute `down(activation(gate(u)) * up(u))`, with `u = norm(x)`."""

    def rotary(self, x: Value, rope: RopeConfig, num_heads: int) -> Value:
        """Apply RoPE to each of the `num_heads` heads of `x`."""

    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        heads: Heads,
        sliding_window: int | None = None,
    ) -> Value:
        """Compute bidirectional attention. `sliding_window` is a radius in tokens."""

    def causal_convolution(self, x: Value, kernel: FloatArray) -> Value:
        """Convolve `x` depthwise with `kernel` of `[channels, 1, kernel_size]`, then apply SiLU."""

    def gated_delta_rule(
        self,
        query: Value,
        key: Value,
        value: Value,
        *,
        decay: Value,
        beta: Value,
        a_log: FloatArray,
        dt_bias: FloatArray,
        heads: Heads,
    ) -> Value:
        """L2-normalize `query` and `key`, and run the recurrence on raw `decay` and `beta`."""

    def pool(self, x: Value) -> Value:
        """Mean-pool `x` over each chunk's span. The result has one row per chunk."""

    def head(self, pooled: Value, head: Head) -> Value:
        """Convert `pooled` to the int8 output vectors."""
