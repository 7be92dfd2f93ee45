"""Nemotron-3-Embed: Ministral3 without the causal mask, with YaRN and Llama 4 query scaling."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

from onnx_ir import Value

from latechunk.errors import LatechunkError
from latechunk.utils.serialization import Key
from latechunk_export.checkpoint import Checkpoint
from latechunk_export.graph.ops import Operators
from latechunk_export.graph.rope import RopeConfig, YarnConfig
from latechunk_export.models.base import Weights, validate_config
from latechunk_export.models.decoder import Decoder
from latechunk_export.models.sentence_transformers import read_text_format, validate_mean_pooling


@dataclass(frozen=True, kw_only=True)
class Ministral3(Decoder):
    model_type = "ministral3"
    head = "linear"

    rope_theta: Annotated[float, Key("theta")]
    yarn: Annotated[YarnConfig, Key("yarn")]
    query_scaling_beta: Annotated[float, Key("query_growth")]

    @classmethod
    def from_config(cls, checkpoint: Checkpoint) -> Self:
        config, embedding_dim = checkpoint.config, checkpoint.config["hidden_size"]
        if config.get("is_causal", True) or config.get("pooling") != "avg":
            raise LatechunkError(
                f"{checkpoint.source} was not trained with mean pooling over all tokens, which "
                "late chunking needs: its config.json must set is_causal=false and pooling=avg"
            )
        validate_mean_pooling(checkpoint)
        rope_parameters = config["rope_parameters"]
        validate_config(
            rope_parameters, rope_type="yarn", type="yarn", truncate=True, attention_factor=None
        )
        # With equal mscale values, YaRN's attention factor is 1.
        validate_config(rope_parameters, mscale=rope_parameters["mscale_all_dim"] or 1)
        original_max_position = rope_parameters["original_max_position_embeddings"]
        return cls(
            text_format=read_text_format(checkpoint),
            dimensions=[embedding_dim // 4, embedding_dim // 2, embedding_dim],
            rope_theta=float(rope_parameters["rope_theta"]),
            yarn=YarnConfig(
                rope_parameters["factor"],
                original_max_position,
                rope_parameters["beta_fast"],
                rope_parameters["beta_slow"],
            ),
            query_scaling_beta=rope_parameters["llama_4_scaling_beta"],
            **cls.parse_common_config(config),
        )

    def _prepare_qk(
        self, attention_weights: Weights, ops: Operators, q: Value, k: Value
    ) -> tuple[Value, Value]:
        rope = RopeConfig(self.heads.head_dim, self.rope_theta, self.max_window, self.yarn)
        query_rope = replace(
            rope, yarn=replace(self.yarn, query_scaling_beta=self.query_scaling_beta)
        )
        q = ops.rotary(q, query_rope, self.heads.num_heads)
        return q, ops.rotary(k, rope, self.heads.num_kv_heads)
