"""pplx-embed-context-v1: Qwen3 without the causal mask."""

import json
from dataclasses import dataclass
from typing import Annotated, Self

from onnx_ir import Value

from latechunk.text.tokenizer import TextFormat
from latechunk.utils.serialization import Key
from latechunk_export.checkpoint import Checkpoint, Shape
from latechunk_export.graph.ops import Operators
from latechunk_export.graph.rope import RopeConfig
from latechunk_export.models.base import Weights, validate_config
from latechunk_export.models.decoder import Decoder
from latechunk_export.models.sentence_transformers import validate_mean_pooling

_SEPARATOR = "<|endoftext|>"
_MATRYOSHKA_DIMS = (128, 256, 512, 1024, 2048)


@dataclass(frozen=True, kw_only=True)
class Qwen3(Decoder):
    model_type = "bidirectional_pplx_qwen3"
    head = "tanh"

    rope_theta: Annotated[float, Key("theta")]

    @classmethod
    def from_config(cls, checkpoint: Checkpoint) -> Self:
        config, embedding_dim = checkpoint.config, checkpoint.config["hidden_size"]
        rope_parameters = config.get("rope_parameters") or config
        validate_config(rope_parameters, rope_type="default", rope_scaling=None)
        validate_mean_pooling(checkpoint, head_module="FlexibleQuantizer")
        return cls(
            text_format=TextFormat("", "", separator=_SEPARATOR),
            dimensions=[*(dim for dim in _MATRYOSHKA_DIMS if dim < embedding_dim), embedding_dim],
            rope_theta=float(rope_parameters["rope_theta"]),
            **cls.parse_common_config(config),
        )

    def build_tokenizer_json(self, checkpoint: Checkpoint) -> str:
        """Unmark the separator as special, because special tokens are encoded as plain text."""
        tokenizer_json = json.loads(super().build_tokenizer_json(checkpoint))
        for token in tokenizer_json["added_tokens"]:
            token["special"] &= token["content"] != _SEPARATOR
        return json.dumps(tokenizer_json, ensure_ascii=False)

    def _prepare_qk(
        self, attention_weights: Weights, ops: Operators, q: Value, k: Value
    ) -> tuple[Value, Value]:
        heads, rope = self.heads, RopeConfig(self.heads.head_dim, self.rope_theta, self.max_window)
        q = ops.norm(q, self._create_norm(attention_weights["q_norm"]), heads.num_heads)
        q = ops.rotary(q, rope, heads.num_heads)
        k = ops.norm(k, self._create_norm(attention_weights["k_norm"]), heads.num_kv_heads)
        return q, ops.rotary(k, rope, heads.num_kv_heads)

    def _list_layer_tensors(self) -> dict[str, Shape]:
        norms = {f"self_attn.{name}_norm": (self.heads.head_dim,) for name in "qk"}
        return super()._list_layer_tensors() | norms
