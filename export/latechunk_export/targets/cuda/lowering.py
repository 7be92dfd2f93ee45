"""The CUDA lowering of the coarse operators, whose contracts are in `graph/ops.py`.

The residual stream, norms, pooling and the head are in fp32. Matmuls are in bfloat16, and attention
is in float16, the only type that the packed kernel supports.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from latechunk.core.batch import MAX_CUDA_TOKENS, TOKEN_OFFSETS
from latechunk.utils.array_types import Array, FloatArray
from latechunk_export.checkpoint import Weight
from latechunk_export.graph.builder import MICROSOFT_DOMAIN, Operand
from latechunk_export.graph.ops import Activation, Heads, Norm
from latechunk_export.graph.rope import RopeConfig
from latechunk_export.quantization.external_data import Int8Matrix, WeightFile
from latechunk_export.quantization.rotation import create_hadamard_matrix
from latechunk_export.targets.base import GpuLowering, operator
from latechunk_export.targets.cuda.blocks import build_mean_pooling, build_sliding_window_attention

_FLOAT = ir.DataType.FLOAT
_MAX_WEIGHT_BLOCK_SIZE = 256


class CudaLowering(GpuLowering):
    max_tokens = MAX_CUDA_TOKENS

    def __init__(self, shared_file: WeightFile, *, keep_fp32: bool = False) -> None:
        super().__init__(shared_file, keep_fp32=keep_fp32)
        g = self.graph
        # Its shape gives the host max_seqlen without a device-to-host copy.
        self._token_offsets = g.add_input(
            TOKEN_OFFSETS, ir.DataType.INT32, ["sequences", "longest"]
        )
        self._attention_dtype = _FLOAT if keep_fp32 else ir.DataType.FLOAT16
        self._dtypes: dict[Value, ir.DataType] = {self.cu_seqlens: ir.DataType.INT64}

    @operator("add")
    def add(self, left: Value, right: Value) -> Value:
        return self.graph("Add", self._cast(left, _FLOAT), self._cast(right, _FLOAT))

    @operator("embed_positions")
    def embed_positions(self, table: FloatArray) -> Value:
        return self.graph("Gather", table, self._get_token_indices()[1])

    @operator("bias")
    def bias(self, x: Value, row: FloatArray) -> Value:
        return self.graph("Add", self._cast(x, _FLOAT), row)

    @operator("activate")
    def activate(self, x: Value, activation: Literal["gelu"]) -> Value:
        return self._add_typed_node("Gelu", x)

    @operator("gate")
    def gate(self, x: Value, gate: Value, activation: Activation) -> Value:
        x, gate = self._cast_to_compute_dtype(x), self._cast_to_compute_dtype(gate)
        if activation == "silu":
            return self._add_typed_node(f"{MICROSOFT_DOMAIN}.SwiGLU", gate, x)
        activated = self.graph({"gelu": "Gelu", "sigmoid": "Sigmoid"}[activation], gate)
        return self._add_typed_node("Mul", x, activated)

    @operator("norm")
    def norm(self, x: Value, norm: Norm, num_heads: int = 1) -> Value:
        return self._apply_norm(self._cast(x, _FLOAT), norm, num_heads)

    @operator("linear")
    def linear(
        self, x: Value, *weights: Weight, norm: Norm | None = None, keep_fp32: bool = False
    ) -> list[Value]:
        if self.weights.is_quantized(*weights):
            matrices = self._get_int8_matrices(weights)
            return self._build_int8_matmuls(self._apply_smoothing(x, norm, matrices[0]), matrices)
        dtype = _FLOAT if keep_fp32 else self._compute_dtype
        x = self._cast(self.norm(x, norm) if norm else x, dtype)
        return [
            self._add_typed_node(
                "Gemm", x, self.output_file.get_or_write_float(weight, dtype), transB=1
            )
            for weight in weights
        ]

    @operator("rotary")
    def rotary(self, x: Value, rope: RopeConfig, num_heads: int) -> Value:
        return self._apply_rope(
            self._cast(x, _FLOAT), self._get_token_indices()[1], rope, num_heads
        )

    @operator("attention")
    def attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        heads: Heads,
        sliding_window: int | None = None,
    ) -> Value:
        g, dtype = self.graph, self._attention_dtype

        def repeat_kv(x: Value) -> Value:
            if heads.num_heads == heads.num_kv_heads:
                return x
            grouped = g("Reshape", x, [-1, heads.num_kv_heads, 1, heads.head_dim])
            return g(
                "Flatten", g("Expand", grouped, [1, 1, heads.num_heads // heads.num_kv_heads, 1])
            )

        q, k, v = (self._cast(x, dtype) for x in (query, key, value))
        qkv = [q, repeat_kv(k), repeat_kv(v)]
        if sliding_window is None:
            packing = self._token_offsets, self._cast(self.cu_seqlens, ir.DataType.INT32)
            op = f"{MICROSOFT_DOMAIN}.PackedMultiHeadAttention"
            return self._add_typed_node(op, *qkv, None, *packing, num_heads=heads.num_heads)
        attention_output = build_sliding_window_attention(
            g,
            self._get_token_indices()[0],
            qkv,
            num_heads=heads.num_heads,
            sliding_window=sliding_window,
            dtype=dtype,
        )
        self._dtypes[attention_output] = dtype
        return attention_output

    @operator("causal_convolution")
    def causal_convolution(self, x: Value, kernel: FloatArray) -> Value:
        g, (channels, _, kernel_size) = self.graph, kernel.shape

        def build_initial_states() -> Value:
            shape = g(
                "Concat",
                g("Shape", self._token_offsets, end=1),
                [channels, kernel_size - 1],
                axis=0,
            )
            return self._cast_to_compute_dtype(g("Expand", 0.0, shape))

        convolved, _ = g.add_node(
            f"{MICROSOFT_DOMAIN}.VarlenCausalConvWithState",
            self._cast_to_compute_dtype(x),
            kernel.astype(self._compute_dtype.numpy()),
            self._cast(self.cu_seqlens, ir.DataType.INT32),
            None,
            g.get_or_build(("zero states", kernel.shape), build_initial_states),
            activation="silu",
            output_count=2,
        )
        self._dtypes[convolved] = self._compute_dtype
        return convolved

    @operator("gated_delta_rule")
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
        head_counts = (
            (query, heads.num_heads),
            (key, heads.num_heads),
            (value, heads.num_kv_heads),
        )
        attention_output = self._add_typed_node(
            f"{MICROSOFT_DOMAIN}.GatedDeltaNet",
            *(
                self._add_typed_node("Reshape", self._cast_to_compute_dtype(x), [0, count, -1])
                for x, count in head_counts
            ),
            self._cast(self.cu_seqlens, ir.DataType.INT32),
            *(decay, beta, None, a_log, dt_bias),
            beta_activation="sigmoid",
            gate_activation="softplus",
            qk_l2_norm=1,
        )
        return self._add_typed_node("Flatten", attention_output)

    @operator("pool")
    def pool(self, x: Value) -> Value:
        return build_mean_pooling(self.graph, self._cast(x, _FLOAT), self.chunk_spans)

    def _scale_channels(self, x: Value, factors: FloatArray) -> Value:
        return self._add_typed_node(
            "Mul", self._cast_to_compute_dtype(x), factors.astype(self._compute_dtype.numpy())
        )

    def _build_int8_matmuls(self, smoothed: Value, matrices: Sequence[Int8Matrix]) -> list[Value]:
        """Apply the Hadamard rotation that `matrices` expect. Activations stay in 16 bits."""
        in_features, numpy_dtype = len(matrices[0].smoothing), self._compute_dtype.numpy()
        rotation = create_hadamard_matrix(in_features).astype(numpy_dtype)
        blocks = self._add_typed_node(
            "Reshape", self._cast_to_compute_dtype(smoothed), [-1, len(rotation)]
        )
        rotated = self._add_typed_node(
            "Reshape", self._add_typed_node("MatMul", blocks, rotation), [-1, in_features]
        )
        block_size = max(math.gcd(in_features, _MAX_WEIGHT_BLOCK_SIZE), 16)

        def build_matmul(matrix: Int8Matrix) -> Value:
            def pack_uint8_blocks() -> list[Array]:
                rows = np.pad(matrix.read(), [(0, 0), (0, -in_features % block_size)])
                return [(rows.view(np.uint8) ^ 0x80).reshape(len(rows), -1, block_size)]

            scales = matrix.scales.astype(numpy_dtype)[:, None].repeat(
                -(-in_features // block_size), axis=1
            )
            return self._add_typed_node(
                f"{MICROSOFT_DOMAIN}.MatMulNBits",
                rotated,
                self.output_file.get_or_write_tensor(matrix.name, pack_uint8_blocks),
                self.output_file.get_or_write_tensor(f"{matrix.name}.scales", lambda: [scales]),
                K=in_features,
                N=len(scales),
                bits=8,
                block_size=block_size,
            )

        return [build_matmul(matrix) for matrix in matrices]

    def _get_token_indices(self) -> tuple[Value, Value]:
        """Return each token's sequence index, and its position in that sequence."""
        g = self.graph

        def build_indices() -> tuple[Value, Value]:
            token_offsets = g(
                "Slice", g("Reshape", self._token_offsets, [-1]), [0], g("Shape", self.input_ids)
            )
            token_offsets = g("Cast", token_offsets, to=ir.DataType.INT64)
            max_seqlen = g("Shape", self._token_offsets, start=1)
            # `Mod` would synchronize with the device.
            sequence_indices = g("Div", token_offsets, max_seqlen)
            return sequence_indices, g("Sub", token_offsets, g("Mul", sequence_indices, max_seqlen))

        return g.get_or_build("tokens", build_indices)

    def _add_typed_node(self, op: str, first: Value, *others: Operand, **attributes: Any) -> Value:
        """Add a node whose output has the dtype of `first`."""
        result = self.graph(op, first, *others, **attributes)
        self._dtypes[result] = self._dtypes.get(first, _FLOAT)
        return result

    def _cast_to_compute_dtype(self, x: Value) -> Value:
        return self._cast(x, self._compute_dtype)

    def _cast(self, x: Value, dtype: ir.DataType) -> Value:
        if self._dtypes.get(x, _FLOAT) == dtype:
            return x
        cast = self.graph.get_or_build((x, dtype), lambda: self.graph("Cast", x, to=dtype))
        self._dtypes[cast] = dtype
        return cast
