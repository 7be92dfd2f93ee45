"""The base of Qwen3 and Ministral3: a Llama-style decoder without its causal mask."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

from onnx_ir import Value

from latechunk.utils.serialization import Key
from latechunk_export.checkpoint import Shape, Weight
from latechunk_export.graph.ops import Heads, Norm, Operators
from latechunk_export.models.base import (
    Architecture,
    Weights,
    select_weights,
    validate_config,
    validate_layer_types,
)

_TRAINED_WINDOW = 32_768


@dataclass(frozen=True, kw_only=True)
class Decoder(Architecture):
    intermediate_size: Annotated[int, Key("intermediate")]
    epsilon: Annotated[float, Key("epsilon")]
    heads: Annotated[Heads, Key("heads")]

    @staticmethod
    def parse_common_config(config: dict[str, Any]) -> dict[str, Any]:
        validate_config(config, hidden_act="silu", attention_bias=False, sliding_window=None)
        layer_count, max_position = config["num_hidden_layers"], config["max_position_embeddings"]
        layer_types = config.get("layer_types") or ["full_attention"] * layer_count
        return {
            "trained_window": min(max_position, _TRAINED_WINDOW),
            "max_window": min(max_position, _TRAINED_WINDOW),
            "hidden_size": config["hidden_size"],
            "vocab_size": config["vocab_size"],
            "layer_types": validate_layer_types(layer_types, layer_count, "full_attention"),
            "intermediate_size": config["intermediate_size"],
            "epsilon": config["rms_norm_eps"],
            "heads": Heads(
                config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]
            ),
        }

    def list_tensors(self) -> dict[str, Shape]:
        return {
            "embed_tokens.weight": (self.vocab_size, self.hidden_size),
            **{
                f"layers.{index}.{name}.weight": shape
                for index in range(len(self.layer_types))
                for name, shape in self._list_layer_tensors().items()
            },
            "norm.weight": (self.hidden_size,),
        }

    def build_embedding(self, weights: Weights, ops: Operators) -> Value:
        return ops.embed(weights["embed_tokens.weight"])

    def build_layer(self, weights: Weights, index: int, ops: Operators, x: Value) -> Value:
        layer_weights = select_weights(weights, f"layers.{index}.")
        attention_weights = select_weights(layer_weights, "self_attn.")
        norm = self._create_norm(layer_weights["input_layernorm"])
        qkv_projs = (attention_weights[f"{name}_proj"] for name in "qkv")
        q, k, v = ops.linear(x, *qkv_projs, norm=norm)
        q, k = self._prepare_qk(attention_weights, ops, q, k)
        attention_output = ops.attention(q, k, v, self.heads)
        x = ops.add(x, *ops.linear(attention_output, attention_weights["o_proj"]))
        gate, up, down = (layer_weights[f"mlp.{name}_proj"] for name in ("gate", "up", "down"))
        norm = self._create_norm(layer_weights["post_attention_layernorm"])
        return ops.add(x, ops.mlp(x, norm, gate, up, down, "silu"))

    def build_pooling(self, weights: Weights, ops: Operators, x: Value) -> Value:
        return ops.pool(ops.norm(x, self._create_norm(weights["norm.weight"])))

    @abstractmethod
    def _prepare_qk(
        self, attention_weights: Weights, ops: Operators, q: Value, k: Value
    ) -> tuple[Value, Value]:
        """Return `q` and `k` ready for attention: with QK-norm, if any, and RoPE."""

    def _list_layer_tensors(self) -> dict[str, Shape]:
        hidden_size, head_dim = self.hidden_size, self.heads.head_dim
        return {
            "input_layernorm": (hidden_size,),
            "self_attn.q_proj": (self.heads.num_heads * head_dim, hidden_size),
            "self_attn.k_proj": (self.heads.num_kv_heads * head_dim, hidden_size),
            "self_attn.v_proj": (self.heads.num_kv_heads * head_dim, hidden_size),
            "self_attn.o_proj": (hidden_size, self.heads.num_heads * head_dim),
            "post_attention_layernorm": (hidden_size,),
            "mlp.gate_proj": (self.intermediate_size, hidden_size),
            "mlp.up_proj": (self.intermediate_size, hidden_size),
            "mlp.down_proj": (hidden_size, self.intermediate_size),
        }

    def _create_norm(self, weight: Weight) -> Norm:
        return Norm("rms", weight.read(), self.epsilon)
