"""ModernBERT: a pre-norm encoder in which most layers use sliding-window attention."""

from dataclasses import dataclass
from typing import Annotated, Self

from onnx_ir import Value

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
from latechunk_export.models.prefixes import NOMIC_MODEL_ID
from latechunk_export.models.sentence_transformers import read_text_format, validate_mean_pooling

# Nomic's model card states this Matryoshka dimension. Its config files do not.
_NOMIC_MATRYOSHKA_DIM = 256

_THETA_KEYS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}


@dataclass(frozen=True, kw_only=True)
class ModernBert(Architecture):
    model_type = "modernbert"
    head = "linear"
    preferred_window = 128

    intermediate_size: Annotated[int, Key("intermediate")]
    epsilon: Annotated[float, Key("epsilon")]
    heads: Annotated[Heads, Key("heads")]
    sliding_window: Annotated[int, Key("reach")]
    rope_thetas: Annotated[dict[str, float], Key("thetas")]

    @classmethod
    def from_config(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        validate_config(config, attention_bias=False, mlp_bias=False, norm_bias=False)
        validate_config(config, hidden_activation="gelu", rope_scaling=None)
        validate_mean_pooling(checkpoint)
        rope_by_layer_type = config.get("rope_parameters") or {
            layer_type: {"rope_theta": config[key]} for layer_type, key in _THETA_KEYS.items()
        }
        for rope_parameters in rope_by_layer_type.values():
            validate_config(rope_parameters, rope_type="default")
        layer_count, hidden_size = config["num_hidden_layers"], config["hidden_size"]
        layer_types = config.get("layer_types") or [
            "sliding_attention"
            if index % config["global_attn_every_n_layers"]
            else "full_attention"
            for index in range(layer_count)
        ]
        num_heads = config["num_attention_heads"]
        is_nomic = checkpoint.matches_model_id(NOMIC_MODEL_ID, NOMIC_MODEL_ID)
        min_dim = min(_NOMIC_MATRYOSHKA_DIM, hidden_size) if is_nomic else hidden_size
        return cls(
            text_format=read_text_format(checkpoint),
            dimensions=sorted({min_dim, hidden_size}),
            trained_window=config["max_position_embeddings"],
            max_window=config["max_position_embeddings"],
            hidden_size=hidden_size,
            vocab_size=config["vocab_size"],
            layer_types=validate_layer_types(layer_types, layer_count, *_THETA_KEYS),
            intermediate_size=config["intermediate_size"],
            epsilon=config["norm_eps"],
            heads=Heads(num_heads, num_heads, hidden_size // num_heads),
            sliding_window=config["local_attention"] // 2,
            rope_thetas={
                layer_type: float(rope_parameters["rope_theta"])
                for layer_type, rope_parameters in rope_by_layer_type.items()
            },
        )

    def list_tensors(self) -> dict[str, Shape]:
        hidden_size = self.hidden_size
        layer_tensors: dict[str, Shape] = {
            "attn_norm": (hidden_size,),
            "attn.Wqkv": (3 * hidden_size, hidden_size),
            "attn.Wo": (hidden_size, hidden_size),
            "mlp_norm": (hidden_size,),
            "mlp.Wi": (2 * self.intermediate_size, hidden_size),
            "mlp.Wo": (hidden_size, self.intermediate_size),
        }
        return {
            "embeddings.tok_embeddings.weight": (self.vocab_size, hidden_size),
            "embeddings.norm.weight": (hidden_size,),
            **{
                f"layers.{index}.{name}.weight": shape
                for index in range(len(self.layer_types))
                for name, shape in layer_tensors.items()
                if (index, name) != (0, "attn_norm")  # layer 0 reuses the embedding norm
            },
            "final_norm.weight": (hidden_size,),
        }

    def build_embedding(self, weights: Weights, ops: Operators) -> Value:
        x = ops.embed(weights["embeddings.tok_embeddings.weight"])
        return ops.norm(x, self._create_norm(weights["embeddings.norm.weight"]))

    def build_layer(self, weights: Weights, index: int, ops: Operators, x: Value) -> Value:
        layer_weights = select_weights(weights, f"layers.{index}.")
        layer_type = self.layer_types[index]
        norm = self._create_norm(layer_weights["attn_norm"]) if index else None
        q, k, v = ops.linear(x, *layer_weights["attn.Wqkv"].split_rows("q", "k", "v"), norm=norm)
        rope = RopeConfig(self.heads.head_dim, self.rope_thetas[layer_type], self.max_window)
        q = ops.rotary(q, rope, self.heads.num_heads)
        k = ops.rotary(k, rope, self.heads.num_kv_heads)
        sliding_window = self.sliding_window if layer_type == "sliding_attention" else None
        attention_output = ops.attention(q, k, v, self.heads, sliding_window)
        x = ops.add(x, *ops.linear(attention_output, layer_weights["attn.Wo"]))
        gate, up = layer_weights["mlp.Wi"].split_rows("gate", "up")
        norm = self._create_norm(layer_weights["mlp_norm"])
        return ops.add(x, ops.mlp(x, norm, gate, up, layer_weights["mlp.Wo"], "gelu"))

    def build_pooling(self, weights: Weights, ops: Operators, x: Value) -> Value:
        return ops.pool(ops.norm(x, self._create_norm(weights["final_norm.weight"])))

    def _create_norm(self, weight: Weight) -> Norm:
        return Norm("layer", weight.read(), self.epsilon)
