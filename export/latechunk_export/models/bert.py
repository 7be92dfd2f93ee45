"""BERT and XLM-RoBERTa, which differ only in the offset into their position embeddings."""

from dataclasses import dataclass
from typing import Annotated, Self

from onnx_ir import Value

from latechunk.utils.serialization import Key
from latechunk_export.checkpoint import Checkpoint, Shape
from latechunk_export.graph.ops import Operators
from latechunk_export.models.base import Weights, validate_config
from latechunk_export.models.post_norm import (
    LayerWeights,
    PostNormEncoder,
    WeightAndBias,
    add_bias_shapes,
)
from latechunk_export.models.sentence_transformers import (
    read_text_format,
    read_trained_window,
    validate_mean_pooling,
)


@dataclass(frozen=True, kw_only=True)
class Bert(PostNormEncoder):
    model_type = "bert"
    preferred_window = 64

    position_offset: Annotated[int, Key("first_position")]

    @classmethod
    def from_config(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        validate_config(config, position_embedding_type="absolute")
        validate_mean_pooling(checkpoint, require_declaration=True)
        position_offset = 0 if cls.model_type == "bert" else config["pad_token_id"] + 1
        position_count = config["max_position_embeddings"] - position_offset
        return cls(
            text_format=read_text_format(checkpoint),
            dimensions=[config["hidden_size"]],
            trained_window=read_trained_window(checkpoint, position_count),
            max_window=position_count,
            position_offset=position_offset,
            **cls.parse_common_config(config),
        )

    def list_tensors(self) -> dict[str, Shape]:
        position_count = self.position_offset + self.max_window
        all_layer_tensors = {
            f"encoder.layer.{index}.{name}": shape
            for index in range(len(self.layer_types))
            for name, shape in self._list_layer_modules().items()
        }
        return {
            "embeddings.word_embeddings.weight": (self.vocab_size, self.hidden_size),
            "embeddings.position_embeddings.weight": (position_count, self.hidden_size),
            "embeddings.token_type_embeddings.weight": (self.type_vocab_size, self.hidden_size),
            **add_bias_shapes({"embeddings.LayerNorm": (self.hidden_size,), **all_layer_tensors}),
        }

    def build_embedding(self, weights: Weights, ops: Operators) -> Value:
        word_table, position_table, token_type_table = (
            weights[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        position_embeddings = ops.embed_positions(
            position_table.read()[self.position_offset :] + token_type_table.read()[0]
        )
        x = ops.add(ops.embed(word_table), position_embeddings)
        return self._apply_norm(ops, x, WeightAndBias.from_weights(weights, "embeddings.LayerNorm"))

    def build_layer(self, weights: Weights, index: int, ops: Operators, x: Value) -> Value:
        modules = (
            WeightAndBias.from_weights(weights, f"encoder.layer.{index}.{name}")
            for name in self._list_layer_modules()
        )
        return self._build_encoder_layer(LayerWeights(*modules), ops, x)

    def _list_layer_modules(self) -> dict[str, Shape]:
        """Return the weight shapes of one layer, in the field order of `LayerWeights`."""
        square_shape = (self.hidden_size, self.hidden_size)
        return {
            **{f"attention.self.{name}": square_shape for name in ("query", "key", "value")},
            "attention.output.dense": square_shape,
            "attention.output.LayerNorm": (self.hidden_size,),
            "intermediate.dense": (self.intermediate_size, self.hidden_size),
            "output.dense": (self.hidden_size, self.intermediate_size),
            "output.LayerNorm": (self.hidden_size,),
        }


class XlmRoberta(Bert):
    model_type = "xlm-roberta"
