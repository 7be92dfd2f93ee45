"""The interface between an architecture and the exporter."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from onnx_ir import Value

from latechunk.core.requests import Task
from latechunk.core.vectors import Head
from latechunk.errors import LatechunkError
from latechunk.text.tokenizer import TextFormat
from latechunk.utils.serialization import Key, to_stored
from latechunk_export.checkpoint import Checkpoint, Shape, Weight
from latechunk_export.graph.ops import Operators
from latechunk_export.models.sentence_transformers import get_tokenizer_overrides

Weights = Mapping[str, Weight]


@dataclass(frozen=True)
class Stage:
    """The embedding, one layer or the pooling: a unit that is built, run and quantized alone."""

    name: str
    build: Callable[[Operators, Value], Value]


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    """A model architecture with the hyperparameters of one checkpoint."""

    model_type: ClassVar[str]
    head: ClassVar[Head]
    preferred_window: ClassVar[int | None] = None
    """Set if `docs/retrieval-quality.md` shows that a longer window lowers retrieval quality."""

    text_format: Annotated[TextFormat, Key("text")]
    dimensions: Annotated[list[int], Key("dimensions")]
    trained_window: Annotated[int, Key("window")]
    """The sequence length that the model was trained or evaluated on."""
    max_window: Annotated[int, Key("max_window")]
    hidden_size: Annotated[int, Key("hidden")]
    vocab_size: Annotated[int, Key("vocabulary")]
    layer_types: Annotated[list[str], Key("layer_types")]

    @classmethod
    @abstractmethod
    def from_config(cls, checkpoint: Checkpoint) -> Self:
        """Read and validate the hyperparameters of `checkpoint`."""

    @abstractmethod
    def list_tensors(self) -> dict[str, Shape]:
        """Return the shape of every tensor that the model reads, by name."""

    def is_unused_tensor(self, name: str) -> bool:
        """Return whether a checkpoint may contain the tensor `name`, which is never read."""
        return False

    def build_tokenizer_json(self, checkpoint: Checkpoint) -> str:
        """Return the bundle's `tokenizer.json` for `checkpoint`."""
        if overrides := get_tokenizer_overrides(checkpoint):
            return json.dumps(
                checkpoint.read_json("tokenizer.json") | overrides, ensure_ascii=False
            )
        return checkpoint.read_text("tokenizer.json")

    @property
    def default_window(self) -> int:
        return min(self.preferred_window or self.trained_window, self.trained_window)

    @property
    def only_for(self) -> Task | None:
        """The only supported task, if documents and queries need different weights."""
        return None

    @abstractmethod
    def build_embedding(self, weights: Weights, ops: Operators) -> Value:
        """Build the input embedding from `weights`."""

    @abstractmethod
    def build_layer(self, weights: Weights, index: int, ops: Operators, x: Value) -> Value:
        """Build the layer at `index`, on the hidden states `x`."""

    @abstractmethod
    def build_pooling(self, weights: Weights, ops: Operators, x: Value) -> Value:
        """Build each chunk's pooled value from the last layer's hidden states `x`."""

    def list_stages(self, weights: Weights) -> list[Stage]:
        """Return the embedding, the layers and the pooling, bound to `weights`."""
        layers = [
            Stage(format_layer_name(index), partial(self.build_layer, weights, index))
            for index in range(len(self.layer_types))
        ]
        embedding = Stage("embedding", lambda ops, _: self.build_embedding(weights, ops))
        return [embedding, *layers, Stage("pooling", partial(self.build_pooling, weights))]

    def describe_vector_space(self) -> dict[str, Any]:
        """Return the settings that the fingerprint covers besides weights and tokenizer."""
        excluded_keys = ("dimensions", "window", "max_window")
        settings = {
            key: value for key, value in to_stored(self).items() if key not in excluded_keys
        }
        return settings | {"model_type": self.model_type, "head": self.head, "pooling": "mean"}


def format_layer_name(index: int) -> str:
    return f"layer-{index:02}"


def validate_config(config: Mapping[str, Any], **supported: object) -> None:
    """Reject values in `config` that differ from `supported`. An absent key is accepted."""
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise LatechunkError(
                f"config.json sets {key} to {config[key]!r}, and only {value!r} is supported"
            )


def validate_layer_types(layer_types: list[str], layer_count: int, *supported: str) -> list[str]:
    """Return `layer_types` if it has `layer_count` entries, all among `supported`."""
    if len(layer_types) != layer_count or not set(layer_types) <= set(supported):
        raise LatechunkError(
            f"config.json must list {layer_count} layer_types, "
            f"each {' or '.join(supported)}: {layer_types}"
        )
    return layer_types


def select_weights(weights: Weights, prefix: str) -> Weights:
    """Return the `weights` under `prefix`, keyed without it and without `.weight`."""
    return {
        name.removeprefix(prefix).removesuffix(".weight"): weight
        for name, weight in weights.items()
        if name.startswith(prefix)
    }
