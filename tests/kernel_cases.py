"""Fused operators with seeded inputs, at awkward sizes or at the 9B's."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from latechunk.engines.pytorch import operators as ops
from latechunk.engines.pytorch.batch_metadata import BatchMetadata, create_probe_inputs
from latechunk.engines.pytorch.kernels.candidates import list_kernels
from latechunk.engines.pytorch.size_classes import SIZE_CLASSES
from latechunk_export.quantization.rotation import create_hadamard_matrix


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    head_norm: int


AWKWARD = Sizes(224, 336, 6, 2, 48, 24, 1, 3, 48, 80, 32)
QWEN_9B = Sizes(4096, 12288, 16, 4, 256, 64, 16, 32, 128, 128, 128)


class CaseBuilder:
    """Each `build_*` method returns an operator and its inputs."""

    def __init__(self, sizes, lengths, device, dtype, static_shape=None):
        self.sizes, self.device, self.dtype = sizes, torch.device(device), dtype
        inputs = create_probe_inputs(lengths, vocab_size=1)
        self.batch = BatchMetadata.from_inputs(inputs, static_shape).copy_to(self.device)
        self._generator = torch.Generator(self.device).manual_seed(0)

    def build_matmul(self):
        return self._create_matmul(self.sizes.hidden, self.sizes.intermediate)

    def build_matmul_swiglu(self):
        sizes = 2 * self.sizes.intermediate, self.sizes.hidden
        return self._create_matmul(*sizes, activation="silu", gated=True)

    def build_matmul_bias_gelu(self):
        width = self.sizes.intermediate
        return self._create_matmul(
            width, self.sizes.hidden, bias=self._sample(width), activation="gelu"
        )

    def build_quantize(self):
        width = self.sizes.intermediate
        return self._create_quantizer(width), [self._sample_rows(width), None, None]

    def build_add_rms_norm(self):
        width = self.sizes.hidden
        op = self._create_quantizer(width, norm=self._create_norm(width), stores_sum=True)
        return op, [self._sample_rows(width, torch.float32), self._sample_rows(width), None]

    def build_add_layer_norm_bias(self):
        width = self.sizes.hidden
        stages = {"norm": self._create_norm(width, "layer"), "stores_normalized": True}
        op = self._create_quantizer(
            width, bias=self._sample(width), scale=self._sample(width), **stages
        )
        return op, [self._sample_rows(width, torch.float32) + 3, self._sample_rows(width), None]

    def build_gated_head_norm(self):
        width, norm = self.sizes.hidden, self._create_norm(self.sizes.head_norm)
        op = self._create_quantizer(width, norm=norm, activation="silu", scale=self._sample(width))
        return op, [self._sample_rows(width), None, self._sample_view(width)]

    def build_sigmoid_gate_to_float(self):
        width = self.sizes.hidden
        op = ops.Rowwise(self.dtype, activation="sigmoid")
        return op, [self._sample_rows(width), None, self._sample_view(width)]

    def build_bias_gelu(self):
        width = self.sizes.hidden
        op = self._create_quantizer(width, bias=self._sample(width), activation="gelu")
        return op, [self._sample_view(width), None, None]

    def build_convolution(self):
        sizes = self.sizes
        widths = [sizes.key_heads * sizes.key_dim] * 2 + [sizes.value_heads * sizes.value_dim]
        taps = tuple(self._sample(4, width) for width in widths)
        norms = [self._create_norm(sizes.key_dim) for _ in range(2)]
        inputs = self._sample_rows(sum(widths) + widths[2]).split([*widths, widths[2]], 1)[:3]
        return ops.CausalConvolution(self.dtype, taps, *norms), [*inputs, self.batch]

    def build_norm_rope(self):
        return self._create_rope(*(self._create_norm(self.sizes.head_dim) for _ in range(2)))

    def build_rope(self):
        return self._create_rope()

    def build_delta_gates(self):
        width, heads = self.sizes.hidden, self.sizes.value_heads
        weight = 2 * self._sample(2 * heads, width) / width**0.5
        op = ops.DeltaGates(weight, self._sample(heads), self._sample(heads), 1e-6)
        return op, [5 * self._sample_rows(width, torch.float32)]

    def build_delta_rule(self, key_correlation=0.0):
        sizes, row_count = self.sizes, self.batch.row_count
        shape = sizes.key_heads, sizes.key_dim
        q, k = (
            functional.normalize(
                self._sample(row_count, *shape) + key_correlation * self._sample(*shape), dim=2
            )
            .flatten(1)
            .to(self.dtype)
            for _ in range(2)
        )
        rates = torch.linspace(-7, 1, sizes.value_heads, device=self.device).exp()
        decay = -rates * functional.softplus(self._sample(row_count, sizes.value_heads))
        beta = torch.sigmoid(2 * self._sample(row_count, sizes.value_heads) + key_correlation)
        v = self._sample_rows(sizes.value_heads * sizes.value_dim)
        return ops.GatedDeltaRule(sizes.key_dim), [q, k, v, decay, beta, self.batch]

    def build_delta_rule_with_correlated_keys(self):
        return self.build_delta_rule(key_correlation=5.0)

    def build_attention(self, sliding_window=None):
        sizes = self.sizes
        q, k = (
            self._sample_rows(n * sizes.head_dim) for n in (sizes.num_heads, sizes.num_kv_heads)
        )
        op = ops.Attention(sizes.head_dim, sliding_window)
        return op, [2 * q, k, self._sample_view(k.shape[1]), self.batch]

    def build_sliding_window_attention(self):
        return self.build_attention(sliding_window=9)

    def _create_matmul(self, output_width, input_width, **options):
        x, weight = (
            self._sample(count, input_width).mul_(40).clamp_(-127, 127).to(torch.int8)
            for count in (self.batch.row_count, output_width)
        )
        token_scales, channel_scales = (
            self._sample(len(matrix)).sigmoid() / 20 / input_width**0.25 for matrix in (x, weight)
        )
        return ops.ScaledMatmul(self.dtype, weight, channel_scales, **options), [x, token_scales]

    def _create_quantizer(self, width, **stages):
        block = torch.from_numpy(create_hadamard_matrix(width)).to(self.device, self.dtype)
        rotation = torch.block_diag(*[block] * (ops.ROTATION_SIZE // len(block)))
        return ops.Rowwise(torch.int8, rotation=rotation, **stages)

    def _create_rope(self, *norms):
        sizes, shape = self.sizes, (self.batch.max_seqlen, self.sizes.rotary_dim // 2)
        tables = [(x.cos(), x.sin()) for x in (self._sample(*shape), self._sample(*shape))]
        q, k = (
            self._sample_view(n * sizes.head_dim) for n in (sizes.num_heads, sizes.num_kv_heads)
        )
        return ops.NormRope(self.dtype, sizes.head_dim, *tables, *norms), [q, k, self.batch]

    def _create_norm(self, size, kind="rms"):
        return ops.Norm(self._sample(size), kind, 1e-5)

    def _sample(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype)

    def _sample_rows(self, width, dtype=None):
        return self._sample(self.batch.row_count, width, dtype=dtype or self.dtype)

    def _sample_view(self, width):
        """Columns of a wider matrix, as a merged projection gives them."""
        return self._sample_rows(width + 8192 if self.sizes is QWEN_9B else 3 * width)[:, -width:]


CASES = [name.removeprefix("build_") for name in vars(CaseBuilder) if name.startswith("build_")]


def list_all_kernels(op, inputs, capability):
    """The candidates of every size class."""
    kernels = {
        kernel.name: kernel
        for size_class in SIZE_CLASSES
        for kernel in list_kernels(op, inputs, size_class.row_count, capability)
    }
    return list(kernels.values())
