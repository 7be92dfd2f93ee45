"""The reference forms of attention and the delta rule, in fp32, on `[tokens, heads, head_dim]`."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from latechunk.engines.pytorch.batch_metadata import BatchMetadata

_QUERY_BLOCK = 256
_DELTA_BLOCK = 64


def run_attention(
    q: Tensor, k: Tensor, v: Tensor, batch: BatchMetadata, sliding_window: int | None
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(len(q) // len(x), 0)[None] for x in (k, v))
        if sliding_window is None:
            return functional.scaled_dot_product_attention(q[None], k, v)[0]
        positions, blocks = torch.arange(q.shape[1], device=q.device), []
        for start in range(0, len(positions), _QUERY_BLOCK):
            rows = slice(start, start + _QUERY_BLOCK)
            keys = slice(max(start - sliding_window, 0), rows.stop + sliding_window)
            visible = (positions[rows, None] - positions[keys]).abs() <= sliding_window
            block = q[None, :, rows], k[:, :, keys], v[:, :, keys]
            blocks.append(functional.scaled_dot_product_attention(*block, visible)[0])
        return torch.cat(blocks, 1)

    return _map_sequences(attend, batch, q, k, v).to(v.dtype)


def run_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, batch: BatchMetadata
) -> Tensor:
    def scan(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        q, k = (x.repeat_interleave(len(v) // len(x), 0) for x in (q, k))
        state, blocks = v.new_zeros(len(v), k.shape[2], v.shape[2]), []
        split = (x.split(_DELTA_BLOCK, 1) for x in (q * q.shape[2] ** -0.5, k, v, decay, beta))
        for block in zip(*split, strict=True):
            mixed, state = _scan_block(state, *block)
            blocks.append(mixed)
        return torch.cat(blocks, 1)

    return _map_sequences(scan, batch, q, k, v, decay[..., None], beta[..., None]).to(v.dtype)


def _scan_block(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's update is linear in those before it, so one triangular solve gives them all."""
    total = decay.cumsum(1)
    retained, decays = total.exp(), (total - total.mT).tril().exp().tril()
    overlaps = beta * decays * (k @ k.mT)
    errors = beta * (v - retained * (k @ state))
    updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    mixed = retained * (q @ state) + (decays * (q @ k.mT)) @ updates
    return mixed, retained[:, -1:] * state + (k * decays[:, -1:].mT).mT @ updates


def _map_sequences(mix: Callable[..., Tensor], batch: BatchMetadata, *values: Tensor) -> Tensor:
    """`mix` takes and returns `[heads, tokens, head_dim]`."""
    bounds = [(a, b) for a, b in pairwise(batch.host_cu_seqlens.tolist()) if b > a]
    parts = (mix(*(x[a:b].float().transpose(0, 1) for x in values)) for a, b in bounds)
    return torch.cat([part.transpose(0, 1) for part in parts])
