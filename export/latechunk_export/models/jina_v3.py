"""jina-embeddings-v3: XLM-RoBERTa with RoPE, and one LoRA adapter per task."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from onnx_ir import Value

from latechunk.core.requests import Task
from latechunk.errors import LatechunkError
from latechunk.text.tokenizer import TextFormat
from latechunk.utils.serialization import Key
from latechunk_export.checkpoint import Checkpoint, Shape
from latechunk_export.graph.ops import Operators
from latechunk_export.graph.rope import RopeConfig
from latechunk_export.models.base import Stage, Weights, validate_config
from latechunk_export.models.post_norm import (
    LayerWeights,
    PostNormEncoder,
    WeightAndBias,
    add_bias_shapes,
)
from latechunk_export.models.sentence_transformers import validate_mean_pooling

_RETRIEVAL_TASKS: dict[str, Task] = {"retrieval.passage": "documents", "retrieval.query": "queries"}
_BASE_SUFFIX, _LORA_A_SUFFIX, _LORA_B_SUFFIX = (
    f".parametrizations.weight.{name}" for name in ("original", "0.lora_A", "0.lora_B")
)


@dataclass(frozen=True, kw_only=True)
class JinaV3(PostNormEncoder):
    model_type = "jina-embeddings-v3"

    rope_theta: Annotated[float, Key("theta")]
    adapters: Annotated[list[str], Key("adapters")]
    adapter: Annotated[str, Key("adapter")]
    lora_rank: Annotated[int, Key("rank")]
    lora_scaling: Annotated[float, Key("strength")]

    @classmethod
    def from_config(cls, checkpoint: Checkpoint) -> Self:
        config, adapter = checkpoint.config, checkpoint.adapter
        validate_config(config, position_embedding_type="rotary")
        validate_mean_pooling(checkpoint)
        if adapter is None or adapter not in config["lora_adaptations"]:
            raise LatechunkError(
                f"{checkpoint.source} needs --adapter, as one of: "
                + ", ".join(config["lora_adaptations"])
            )
        document_task, query_task = (
            _RETRIEVAL_TASKS if adapter in _RETRIEVAL_TASKS else (adapter, adapter)
        )
        prefixes = config["task_instructions"]
        window = config["max_position_embeddings"] - 2  # XLM-RoBERTa reserves two positions
        return cls(
            text_format=TextFormat(
                prefixes[document_task], prefixes[query_task], special_tokens=True
            ),
            dimensions=sorted({*config["matryoshka_dimensions"], config["hidden_size"]}),
            trained_window=window,
            max_window=window,
            rope_theta=float(config["rotary_emb_base"]),
            adapters=config["lora_adaptations"],
            adapter=adapter,
            lora_rank=config["lora_rank"],
            lora_scaling=config["lora_alpha"] / config["lora_rank"],
            **cls.parse_common_config(config),
        )

    @property
    def only_for(self) -> Task | None:
        return _RETRIEVAL_TASKS.get(self.adapter)

    def describe_vector_space(self) -> dict[str, Any]:
        """Merge the two retrieval adapters, which were trained to share one vector space."""
        return super().describe_vector_space() | {"adapter": self.adapter.partition(".")[0]}

    def list_tensors(self) -> dict[str, Shape]:
        hidden_size, adapter_count = self.hidden_size, len(self.adapters)
        layer_tensors: dict[str, Shape] = {
            "mixer.Wqkv": (3 * hidden_size, hidden_size),
            "mixer.out_proj": (hidden_size, hidden_size),
            "norm1": (hidden_size,),
            "mlp.fc1": (self.intermediate_size, hidden_size),
            "mlp.fc2": (hidden_size, self.intermediate_size),
            "norm2": (hidden_size,),
        }
        all_layer_tensors = {
            f"encoder.layers.{index}.{name}": shape
            for index in range(len(self.layer_types))
            for name, shape in layer_tensors.items()
        }
        base_tensors = add_bias_shapes({"emb_ln": (hidden_size,), **all_layer_tensors}) | {
            "embeddings.word_embeddings.weight": (self.vocab_size, hidden_size),
            "embeddings.token_type_embeddings.weight": (self.type_vocab_size, hidden_size),
        }
        tensors: dict[str, Shape] = {}
        for name, shape in base_tensors.items():
            if len(shape) == 1:
                tensors[f"roberta.{name}"] = shape
                continue
            module = f"roberta.{name.removesuffix('.weight')}"
            left, right = _get_lora_factor_names(module)
            tensors[module + _BASE_SUFFIX] = shape
            tensors[left] = (adapter_count, shape[0], self.lora_rank)
            tensors[right] = (adapter_count, self.lora_rank, shape[1])
        return tensors

    def list_stages(self, weights: Weights) -> list[Stage]:
        merged, adapter_index = dict(weights), self.adapters.index(self.adapter)
        for name in self.list_tensors():
            if (module := name.removesuffix(_BASE_SUFFIX)) != name:
                left, right = (
                    weights[factor].read()[adapter_index]
                    for factor in _get_lora_factor_names(module)
                )
                lora_factors = left * np.float32(self.lora_scaling), right
                merged[f"{module}.weight"] = replace(weights[name], lora_factors=lora_factors)
        return super().list_stages(merged)

    def build_embedding(self, weights: Weights, ops: Operators) -> Value:
        word_embeddings = ops.embed(weights["roberta.embeddings.word_embeddings.weight"])
        x = ops.bias(
            word_embeddings, weights["roberta.embeddings.token_type_embeddings.weight"].read()[0]
        )
        return self._apply_norm(ops, x, WeightAndBias.from_weights(weights, "roberta.emb_ln"))

    def build_layer(self, weights: Weights, index: int, ops: Operators, x: Value) -> Value:
        fused_qkv, *others = (
            WeightAndBias.from_weights(weights, f"roberta.encoder.layers.{index}.{name}")
            for name in ("mixer.Wqkv", "mixer.out_proj", "norm1", "mlp.fc1", "mlp.fc2", "norm2")
        )
        qkv = map(
            WeightAndBias, fused_qkv.weight.split_rows("q", "k", "v"), np.split(fused_qkv.bias, 3)
        )
        rope = RopeConfig(self.heads.head_dim, self.rope_theta, self.max_window)
        return self._build_encoder_layer(LayerWeights(*qkv, *others), ops, x, rope)


def _get_lora_factor_names(module: str) -> tuple[str, str]:
    """Return the LoRA factor names in matmul order, which is reversed for an embedding table."""
    lora_a, lora_b = module + _LORA_A_SUFFIX, module + _LORA_B_SUFFIX
    return (lora_a, lora_b) if "embeddings" in module else (lora_b, lora_a)
