"""Attention and the delta rule on library kernels. Each library is imported on first use."""

import os

import torch
from torch import Tensor

from latechunk.engines.pytorch.batch_metadata import BatchMetadata
from latechunk.engines.pytorch.operators import Attention, GatedDeltaRule

_MAX_FLASH_ATTENTION_4_SEQUENCES = 256  # for more, it compiles another scheduler


def run_flash_attention_2(
    op: Attention, q: Tensor, k: Tensor, v: Tensor, batch: BatchMetadata
) -> tuple[Tensor]:
    """The operator behind `varlen_attn`, which takes grouped heads only after torch 2.11."""
    radius = -1 if op.sliding_window is None else op.sliding_window
    output = torch.ops.aten._flash_attention_forward(
        *op.split_heads(q, k, v),
        *(batch.cu_seqlens, batch.cu_seqlens, batch.max_seqlen, batch.max_seqlen),
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        window_size_left=radius,
        window_size_right=radius,
    )[0]
    return (output.flatten(1),)


def run_flash_attention_3(
    op: Attention, q: Tensor, k: Tensor, v: Tensor, batch: BatchMetadata
) -> tuple[Tensor]:
    from fa3_fwd_interface import flash_attn_varlen_func

    output = flash_attn_varlen_func(
        *op.split_heads(q, k, v),
        *(batch.cu_seqlens, batch.cu_seqlens, batch.max_seqlen, batch.max_seqlen),
    )
    return (output.flatten(1),)


def run_flash_attention_4(
    op: Attention, q: Tensor, k: Tensor, v: Tensor, batch: BatchMetadata
) -> tuple[Tensor]:
    """It compiles on first use. Given `max_seqlen`, it would compile again for other lengths."""
    if len(batch.cu_seqlens) > _MAX_FLASH_ATTENTION_4_SEQUENCES:
        return run_flash_attention_2(op, q, k, v, batch)
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    from flash_attn.cute import flash_attn_varlen_func

    output, _ = flash_attn_varlen_func(
        *op.split_heads(q, k, v),
        cu_seqlens_q=batch.cu_seqlens,
        cu_seqlens_k=batch.cu_seqlens,
        window_size=(op.sliding_window, op.sliding_window),
    )
    return (output.flatten(1),)


def run_fla_delta_rule(
    op: GatedDeltaRule,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    batch: BatchMetadata,
) -> tuple[Tensor]:
    """It reads the sequence boundaries on the host, so a CUDA graph cannot capture it."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output = chunk_gated_delta_rule(
        *(x[None] for x in (*op.split_heads(q, k, v, decay), decay, beta)),
        cu_seqlens=batch.cu_seqlens,
        cu_seqlens_cpu=batch.host_cu_seqlens,
    )[0]
    return (output[0].flatten(1),)
