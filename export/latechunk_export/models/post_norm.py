"""The base of BERT-style encoders: linear layers with biases, and LayerNorm after each residual."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

from onnx_ir import Value

from latechunk.utils.array_types import FloatArray
from latechunk.utils.serialization import Key
from latechunk_export.checkpoint import Shape, Weight
from latechunk_export.graph.ops import Heads, Norm, Operators
from latechunk_export.graph.rope import RopeConfig
from latechunk_export.models.base import Architecture, Weights, validate_config


class WeightAndBias(NamedTuple):
    weight: Weight
    bias: FloatArray

    @classmethod
    def from_weights(cls, weights: Weights, module: str) -> Self:
        return cls(weights[f"{module}.weight"], weights[f"{module}.bias"].read())


class LayerWeights(NamedTuple):
    query: WeightAndBias
    key: WeightAndBias
    value: WeightAndBias
    output: WeightAndBias
    attention_norm: WeightAndBias
    up: WeightAndBias
    down: WeightAndBias
    mlp_norm: WeightAndBias


@dataclass(frozen=True, kw_only=True)
class PostNormEncoder(Architecture):
    head = "linear"

    intermediate_size: Annotated[int, Key("intermediate")]
    epsilon: Annotated[float, Key("epsilon")]
    heads: Annotated[Heads, Key("heads")]
    type_vocab_size: Annotated[int, Key("token_types")]

    @staticmethod
    def parse_common_config(config: dict[str, Any]) -> dict[str, Any]:
        validate_config(config, hidden_act="gelu", is_decoder=False)
        hidden_size, num_heads = config["hidden_size"], config["num_attention_heads"]
        return {
            "hidden_size": hidden_size,
            "vocab_size": config["vocab_size"],
            "layer_types": ["full_attention"] * config["num_hidden_layers"],
            "intermediate_size": config["intermediate_size"],
            "epsilon": config["layer_norm_eps"],
            "heads": Heads(num_heads, num_heads, hidden_size // num_heads),
            "type_vocab_size": config["type_vocab_size"],
        }

    def is_unused_tensor(self, name: str) -> bool:
        return "pooler." in name

    def build_pooling(self, weights: Weights, ops: Operators, x: Value) -> Value:
        return ops.pool(x)

    def _build_encoder_layer(
        self, layer_weights: LayerWeights, ops: Operators, x: Value, rope: RopeConfig | None = None
    ) -> Value:
        def apply_linear(x: Value, *modules: WeightAndBias) -> list[Value]:
            outputs = ops.linear(x, *(module.weight for module in modules))
            return [ops.bias(y, module.bias) for y, module in zip(outputs, modules, strict=True)]

        q, k, v = apply_linear(x, layer_weights.query, layer_weights.key, layer_weights.value)
        if rope:
            q, k = (ops.rotary(y, rope, self.heads.num_heads) for y in (q, k))
        x = ops.add(x, *apply_linear(ops.attention(q, k, v, self.heads), layer_weights.output))
        x = self._apply_norm(ops, x, layer_weights.attention_norm)
        activations = ops.activate(apply_linear(x, layer_weights.up)[0], "gelu")
        return self._apply_norm(
            ops, ops.add(x, *apply_linear(activations, layer_weights.down)), layer_weights.mlp_norm
        )

    def _apply_norm(self, ops: Operators, x: Value, norm: WeightAndBias) -> Value:
        return ops.bias(ops.norm(x, Norm("layer", norm.weight.read(), self.epsilon)), norm.bias)


def add_bias_shapes(modules: dict[str, Shape]) -> dict[str, Shape]:
    """Return the weight and bias shapes of `modules`, given their weight shapes."""
    return {
        f"{module}.{name}": tensor_shape
        for module, shape in modules.items()
        for name, tensor_shape in (("weight", shape), ("bias", shape[:1]))
    }
