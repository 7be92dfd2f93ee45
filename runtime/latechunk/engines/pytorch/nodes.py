"""The graph's nodes in plain PyTorch. Each takes and returns a row for each token or chunk.

Arithmetic is in fp32. The fused operators' reference forms are composed of these.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
}


def embed_tokens(ids: Tensor, table: Tensor, scales: Tensor | None = None) -> Tensor:
    return table[ids] if scales is None else (table[ids] * scales[ids]).flatten(1)


def embed_positions(positions: Tensor, table: Tensor) -> Tensor:
    return table[positions.clamp(max=len(table) - 1)]  # padding can be longer than the table


def apply_activation(x: Tensor, *, activation: str) -> Tensor:
    return _ACTIVATIONS[activation](x.float())


def apply_norm(x: Tensor, weight: Tensor, *, kind: str, epsilon: float) -> Tensor:
    heads = torch.unflatten(x.float(), 1, (-1, len(weight)))
    if kind == "layer":
        heads = heads - heads.mean(2, keepdim=True)
    return (heads * torch.rsqrt(heads.square().mean(2, keepdim=True) + epsilon) * weight).flatten(1)


def apply_linear(x: Tensor, weight: Tensor) -> Tensor:
    x = x.to(weight.dtype)
    if x.is_cpu:  # most CPUs have no fast 16-bit GEMM
        return (x.float() @ weight.float().T).to(weight.dtype)
    return x @ weight.T


def apply_rope(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *, heads: int) -> Tensor:
    half = cos.shape[1]
    by_head = torch.unflatten(x.float(), 1, (heads, -1))
    first, second, rest = by_head.tensor_split([half, 2 * half], 2)
    cos, sin = cos[positions][:, None], sin[positions][:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2).flatten(1)


def apply_convolution(x: Tensor, positions: Tensor, taps: Tensor) -> Tensor:
    """Causal and depthwise, then SiLU. `taps` has a row for each lag."""
    total = x.float() * taps[0]
    for lag in range(1, len(taps)):
        total[lag:] += torch.where(positions[lag:, None] >= lag, x[:-lag].float(), 0) * taps[lag]
    return functional.silu(total)


def compute_delta_gates(
    decay: Tensor, beta: Tensor, a_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the logarithm of the state's decay, and the rate of its update."""
    return -a_log.exp() * functional.softplus(decay + dt_bias), beta.sigmoid()


def apply_head(pooled: Tensor, *, head: str) -> Tensor:
    if head == "tanh":
        bounded = pooled.tanh()
    else:
        bounded = pooled / pooled.abs().amax(1, keepdim=True).clamp(min=1e-12)
    return (bounded * 127).round().to(torch.int8)


NODE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "CausalConvolution": apply_convolution,
    "DeltaGates": compute_delta_gates,
    "Embed": embed_tokens,
    "EmbedPositions": embed_positions,
    "Identity": torch.clone,
}
"""For the nodes without attributes, by their ONNX type."""


def get_node_function(op_type: str, attributes: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the function of a node that the fusion pass left unfused, with `attributes` bound."""
    if op_type == "Head":
        return partial(apply_head, head=attributes["head"])
    if op_type == "Rotary":
        return partial(apply_rope, heads=attributes["heads"])
    return NODE_FUNCTIONS[op_type]
