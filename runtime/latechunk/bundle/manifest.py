"""The manifest of a bundle, and the names of its files."""

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from latechunk.bundle.cost_model import CostModel
from latechunk.core.requests import CHUNKING_VERSION, POOLING_VERSION, ModelInfo, Task
from latechunk.core.vectors import Head
from latechunk.errors import LatechunkError
from latechunk.text.tokenizer import TextFormat
from latechunk.utils.serialization import Key, parse_fields, to_stored

FORMAT_VERSION = 1

GRAPH_FILE = "model.onnx"
TOKENIZER_FILE = "tokenizer.json"
MANIFEST_FILE = "manifest.json"
CANARY_FILE = "canary.npz"

_MAX_MANIFEST_BYTES = 2**20


@dataclass(frozen=True)
class QuantizationAccuracy:
    """The cosine between int8 and float chunk vectors, measured at export on held-out text."""

    mean_cosine: Annotated[float, Key("mean_cosine")]
    min_cosine: Annotated[float, Key("least_cosine")]
    float_layers: Annotated[list[str], Key("float_layers")]
    """The modules kept in float to meet the export threshold: stages such as `layer-00`, and
    projections such as `layer-01/mlp.down_proj`."""


@dataclass(frozen=True)
class Manifest:
    source: Annotated[str, Key("source")]
    """A Hub name, or the checkpoint directory that was exported."""
    revision: Annotated[str | None, Key("revision")]
    architecture: Annotated[str, Key("family")]
    target: Annotated[str, Key("target")]
    precision: Annotated[str, Key("precision")]
    fingerprint: Annotated[str, Key("fingerprint")]
    text_format: Annotated[TextFormat, Key("text")]
    head: Annotated[Head, Key("head")]
    dimensions: Annotated[list[int], Key("dimensions")]
    window: Annotated[int, Key("window")]
    max_window: Annotated[int, Key("max_window")]
    accuracy: Annotated[QuantizationAccuracy | None, Key("accuracy")]
    cost_model: Annotated[CostModel, Key("cost")]
    checksums: Annotated[dict[str, str], Key("checksums")]
    """The SHA-256 of every other file in the bundle."""
    layer_repeats: Annotated[int, Key("layer_repeats")] = 1
    adapter: Annotated[str | None, Key("adapter")] = None
    only_for: Annotated[Task | None, Key("only_for")] = None
    has_prefix_overrides: Annotated[bool, Key("has_prefix_overrides")] = False
    """Whether an export argument overrode a prefix of the checkpoint."""
    format_version: Annotated[int, Key("format_version")] = FORMAT_VERSION

    def create_model_info(self, device: str) -> ModelInfo:
        """Return the description of this bundle when it is loaded on `device`."""
        return ModelInfo(
            name=self.source,
            fingerprint=self.fingerprint,
            head=self.head,
            dimensions=self.dimensions,
            window=self.window,
            max_window=self.max_window,
            precision=self.precision,
            device=device,
            only_for=self.only_for,
            pooling_version=POOLING_VERSION,
            chunking_version=CHUNKING_VERSION,
        )

    def write(self, directory: Path) -> None:
        """Write the manifest into `directory`."""
        fields = to_stored(self)
        # Omit unused newer keys, so that older replicas load the bundle during a rolling upgrade.
        if not self.adapter:
            del fields["adapter"], fields["only_for"]
        if not self.has_prefix_overrides:
            del fields["has_prefix_overrides"]
        content = json.dumps(fields, indent=2)
        (directory / MANIFEST_FILE).write_text(content + "\n", encoding="utf-8")

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Read and validate the manifest in `directory`."""
        path = directory / MANIFEST_FILE
        if not path.is_file():
            raise LatechunkError(
                f"{directory} is not a bundle: it has no {MANIFEST_FILE}. "
                "`latechunk export` creates one."
            )
        try:
            if (size := path.stat().st_size) > _MAX_MANIFEST_BYTES:
                raise ValueError(
                    f"size {size:,} exceeds the limit of {_MAX_MANIFEST_BYTES:,} bytes"
                )
            fields = json.loads(path.read_bytes())
            if fields["format_version"] != FORMAT_VERSION:
                raise LatechunkError(
                    f"{directory} has format_version={fields['format_version']!r:.20}, and this "
                    f"latechunk supports version {FORMAT_VERSION}: upgrade latechunk"
                )
            manifest = parse_fields(cls, fields, "manifest")
            manifest._validate_values()
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise LatechunkError(f"{path} is not a valid manifest: {error!r}") from error
        return manifest

    def _validate_values(self) -> None:
        """Reject impossible sizes, and files outside the bundle, which `deploy` would copy."""
        sizes = {
            "dimensions": self.dimensions or [0],
            "window": [self.window],
            "max_window": [self.max_window],
            "layer_repeats": [self.layer_repeats],
            "cost.linear_weights": [self.cost_model.linear_weight_count],
            "cost.attention": [
                size
                for layer in self.cost_model.attention_layers
                for size in layer
                if size is not None
            ],
        }
        for name, values in sizes.items():
            if invalid := [value for value in values if not 0 < value < 2**63]:
                raise ValueError(f"{name}={invalid[0]!r:.30} must be a positive 64-bit integer")
        if self.window > self.max_window:
            raise ValueError(f"window={self.window} exceeds max_window={self.max_window}")
        for name in self.checksums:
            file = PurePosixPath(name)
            if file.is_absolute() or ".." in file.parts or not name.isprintable():
                raise ValueError(f"checksums key {name!r:.100} must be a path inside the bundle")
