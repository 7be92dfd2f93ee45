"""Perplexity's contextual Qwen3.5: causal Gated DeltaNet and bidirectional gated attention."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from onnx_ir import Value

from latechunk.errors import LatechunkError
from latechunk.text.tokenizer import TextFormat
from latechunk.utils.serialization import Key
from latechunk_export.checkpoint import Checkpoint, Shape, Weight
from latechunk_export.graph.ops import Heads, Norm, Operators
from latechunk_export.graph.rope import RopeConfig
from latechunk_export.models.base import (
    Architecture,
    Weights,
    select_weights,
    validate_config,
    validate_layer_types,
)

_EVALUATED_WINDOW = 32_768
_MATRYOSHKA_DIM = 1024


@dataclass(frozen=True, kw_only=True)
class Qwen35(Architecture):
    model_type = "pplx_contextual_qwen3_5"
    head = "tanh"

    intermediate_size: Annotated[int, Key("intermediate")]
    epsilon: Annotated[float, Key("epsilon")]
    attention_heads: Annotated[Heads, Key("attention_heads")]
    rotary_dim: Annotated[int, Key("rotary_size")]
    rope_theta: Annotated[float, Key("rotary_theta")]
    delta_heads: Annotated[Heads, Key("delta_heads")]
    delta_value_head_dim: Annotated[int, Key("delta_value_size")]
    conv_kernel_size: Annotated[int, Key("convolution_taps")]

    @classmethod
    def from_config(cls, checkpoint: Checkpoint) -> Self:
        root_config, config = checkpoint.config, checkpoint.config["text_config"]
        rope_parameters = config["rope_parameters"]
        validate_config(config, hidden_act="silu", attention_bias=False, attn_output_gate=True)
        validate_config(rope_parameters, rope_type="default")
        if config.get("is_causal", True):
            raise LatechunkError(
                "text_config must set is_causal to false for bidirectional attention"
            )
        embedding_dim = root_config["embedding_dim"]
        max_window = min(root_config["document_length"], config["max_position_embeddings"])
        partial_rotary_factor = (
            rope_parameters.get("partial_rotary_factor") or config["partial_rotary_factor"]
        )
        return cls(
            text_format=TextFormat(
                document_prefix=root_config["document_prefix"],
                query_prefix="",
                query_token=root_config["query_prefix"],
                separator=root_config["boundary_marker"],
            ),
            dimensions=sorted({min(embedding_dim, _MATRYOSHKA_DIM), embedding_dim}),
            trained_window=min(_EVALUATED_WINDOW, max_window),
            max_window=max_window,
            hidden_size=config["hidden_size"],
            vocab_size=config["vocab_size"],
            layer_types=validate_layer_types(
                config["layer_types"],
                config["num_hidden_layers"],
                "linear_attention",
                "full_attention",
            ),
            intermediate_size=config["intermediate_size"],
            epsilon=config["rms_norm_eps"],
            attention_heads=Heads(
                config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
            ),
            rotary_dim=int(config["head_dim"] * partial_rotary_factor),
            rope_theta=float(rope_parameters["rope_theta"]),
            delta_heads=Heads(
                config["linear_num_key_heads"],
                config["linear_num_value_heads"],
                config["linear_key_head_dim"],
            ),
            delta_value_head_dim=config["linear_value_head_dim"],
            conv_kernel_size=config["linear_conv_kernel_dim"],
        )

    def list_tensors(self) -> dict[str, Shape]:
        hidden_size, heads, delta_heads = self.hidden_size, self.attention_heads, self.delta_heads
        q_dim, kv_dim = heads.num_heads * heads.head_dim, heads.num_kv_heads * heads.head_dim
        value_dim = delta_heads.num_kv_heads * self.delta_value_head_dim
        conv_dim = 2 * delta_heads.num_heads * delta_heads.head_dim + value_dim
        attention_tensors: dict[str, dict[str, Shape]] = {
            "full_attention": {
                "self_attn.q_proj.weight": (2 * q_dim, hidden_size),
                "self_attn.k_proj.weight": (kv_dim, hidden_size),
                "self_attn.v_proj.weight": (kv_dim, hidden_size),
                "self_attn.o_proj.weight": (hidden_size, q_dim),
                "self_attn.q_norm.weight": (heads.head_dim,),
                "self_attn.k_norm.weight": (heads.head_dim,),
            },
            "linear_attention": {
                "linear_attn.in_proj_qkv.weight": (conv_dim, hidden_size),
                "linear_attn.in_proj_z.weight": (value_dim, hidden_size),
                "linear_attn.in_proj_a.weight": (delta_heads.num_kv_heads, hidden_size),
                "linear_attn.in_proj_b.weight": (delta_heads.num_kv_heads, hidden_size),
                "linear_attn.out_proj.weight": (hidden_size, value_dim),
                "linear_attn.conv1d.weight": (conv_dim, 1, self.conv_kernel_size),
                "linear_attn.A_log": (delta_heads.num_kv_heads,),
                "linear_attn.dt_bias": (delta_heads.num_kv_heads,),
                "linear_attn.norm.weight": (self.delta_value_head_dim,),
            },
        }
        common_tensors: dict[str, Shape] = {
            "input_layernorm.weight": (hidden_size,),
            "post_attention_layernorm.weight": (hidden_size,),
            "mlp.gate_proj.weight": (self.intermediate_size, hidden_size),
            "mlp.up_proj.weight": (self.intermediate_size, hidden_size),
            "mlp.down_proj.weight": (hidden_size, self.intermediate_size),
        }
        return {
            "language_model.embed_tokens.weight": (self.vocab_size, hidden_size),
            **{
                f"language_model.layers.{index}.{name}": shape
                for index, layer_type in enumerate(self.layer_types)
                for name, shape in (attention_tensors[layer_type] | common_tensors).items()
            },
            "language_model.norm.weight": (hidden_size,),
            "contextual_projection.weight": (self.dimensions[-1], hidden_size),
        }

    def is_unused_tensor(self, name: str) -> bool:
        return name.startswith("visual.")

    def build_embedding(self, weights: Weights, ops: Operators) -> Value:
        return ops.embed(weights["language_model.embed_tokens.weight"])

    def build_layer(self, weights: Weights, index: int, ops: Operators, x: Value) -> Value:
        layer_weights = select_weights(weights, f"language_model.layers.{index}.")
        norm = self._create_norm(layer_weights["input_layernorm"])
        if self.layer_types[index] == "full_attention":
            prefix, build_attention = "self_attn.", self._build_attention
        else:
            prefix, build_attention = "linear_attn.", self._build_delta_net
        x = ops.add(x, build_attention(select_weights(layer_weights, prefix), ops, x, norm))
        norm = self._create_norm(layer_weights["post_attention_layernorm"])
        gate, up, down = (layer_weights[f"mlp.{name}_proj"] for name in ("gate", "up", "down"))
        return ops.add(x, ops.mlp(x, norm, gate, up, down, "silu"))

    def build_pooling(self, weights: Weights, ops: Operators, x: Value) -> Value:
        pooled = ops.pool(ops.norm(x, self._create_norm(weights["language_model.norm.weight"])))
        return ops.linear(pooled, weights["contextual_projection.weight"], keep_fp32=True)[0]

    def _build_attention(self, weights: Weights, ops: Operators, x: Value, norm: Norm) -> Value:
        heads = self.attention_heads
        rope = RopeConfig(self.rotary_dim, self.rope_theta, self.max_window)
        # q_proj stores each head's query rows, followed by its gate rows.
        rows = np.arange(weights["q_proj"].shape[0]).reshape(heads.num_heads, 2, heads.head_dim)
        query_proj = weights["q_proj"].select_rows("q", rows[:, 0])
        gate_proj = weights["q_proj"].select_rows("gate", rows[:, 1])
        q, gate, k, v = ops.linear(
            x, query_proj, gate_proj, weights["k_proj"], weights["v_proj"], norm=norm
        )
        q = ops.norm(q, self._create_norm(weights["q_norm"]), heads.num_heads)
        q = ops.rotary(q, rope, heads.num_heads)
        k = ops.norm(k, self._create_norm(weights["k_norm"]), heads.num_kv_heads)
        k = ops.rotary(k, rope, heads.num_kv_heads)
        attention_output = ops.gate(ops.attention(q, k, v, heads), gate, "sigmoid")
        return ops.linear(attention_output, weights["o_proj"])[0]

    def _build_delta_net(self, weights: Weights, ops: Operators, x: Value, norm: Norm) -> Value:
        heads, qkv = self.delta_heads, weights["in_proj_qkv"]
        key_dim = heads.num_heads * heads.head_dim
        row_ranges = {
            "q": range(key_dim),
            "k": range(key_dim, 2 * key_dim),
            "v": range(2 * key_dim, qkv.shape[0]),
        }
        qkv_projs = [qkv.select_rows(label, rows) for label, rows in row_ranges.items()]
        *projected, z = ops.linear(x, *qkv_projs, weights["in_proj_z"], norm=norm)
        decay, beta = ops.linear(
            x, weights["in_proj_a"], weights["in_proj_b"], norm=norm, keep_fp32=True
        )
        kernel = weights["conv1d"].read()
        q, k, v = (
            ops.causal_convolution(projection, kernel[rows.start : rows.stop])
            for projection, rows in zip(projected, row_ranges.values(), strict=True)
        )
        a_log, dt_bias = weights["A_log"].read(), weights["dt_bias"].read()
        attention_output = ops.gated_delta_rule(
            q, k, v, decay=decay, beta=beta, a_log=a_log, dt_bias=dt_bias, heads=heads
        )
        # Unlike the other norms, this one is not zero-centered: it scales by the stored weight.
        output_norm = Norm("rms", weights["norm"].read(), self.epsilon)
        attention_output = ops.norm(attention_output, output_norm, heads.num_kv_heads)
        return ops.linear(ops.gate(attention_output, z, "silu"), weights["out_proj"])[0]

    def _create_norm(self, weight: Weight) -> Norm:
        return Norm("rms", 1 + weight.read(), self.epsilon)
