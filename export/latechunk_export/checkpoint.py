"""Read a checkpoint one tensor at a time. Its code is never run, and no pickle is loaded."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import ml_dtypes  # noqa: F401 - registers bfloat16 with numpy, for safetensors
import numpy as np
from safetensors import SafetensorError, safe_open

from latechunk.bundle.manifest import Manifest
from latechunk.errors import LatechunkError
from latechunk.utils.array_types import FloatArray, IndexArray
from latechunk.utils.progress import open_tqdm_class

Shape = tuple[int, ...]

_ROW_BLOCK_ELEMENTS = 1 << 24
_HEAD_FILE = "contextual_head.safetensors"
_METADATA_PATTERNS = [
    "*config*.json",
    "modules.json",
    "tokenizer.json",
    "model.safetensors.index.json",
]


@dataclass(frozen=True)
class Weight:
    """A tensor, or a subset of its rows, that stays on disk until it is read."""

    name: str
    shape: Shape
    file: Path
    key: str
    row_indices: IndexArray | None = None
    lora_factors: tuple[FloatArray, FloatArray] | None = None
    """LoRA factors whose matrix product is added to the tensor."""

    def split_rows(self, *labels: str) -> list[Self]:
        """Split the rows into equal slices, one for each of `labels`."""
        return list(map(self.select_rows, labels, np.split(np.arange(self.shape[0]), len(labels))))

    def select_rows(self, label: str, row_indices: range | IndexArray) -> Self:
        """Return the rows at `row_indices` as a weight whose name ends in `label`."""
        rows = np.asarray(row_indices, np.int64).ravel()
        shape = (len(rows), *self.shape[1:])
        return replace(self, name=f"{self.name}.{label}", shape=shape, row_indices=rows)

    def read(self) -> FloatArray:
        """Return the values in fp32."""
        if self.row_indices is None:
            return self._read_rows(0, self.shape[0])
        first_row = int(self.row_indices.min())
        return self._read_rows(first_row, int(self.row_indices.max()) + 1).take(
            self.row_indices - first_row, axis=0
        )

    def iter_row_blocks(self) -> Iterator[FloatArray]:
        """Yield the values in blocks of rows: an embedding table is larger than any layer."""
        if self.row_indices is not None:
            yield self.read()
            return
        block_rows = max(_ROW_BLOCK_ELEMENTS // math.prod(self.shape[1:]), 1)
        for start in range(0, self.shape[0], block_rows):
            yield self._read_rows(start, min(start + block_rows, self.shape[0]))

    def _read_rows(self, start: int, stop: int) -> FloatArray:
        # Reopening unmaps the pages of the previous read, which would count toward RSS.
        with safe_open(self.file, "numpy") as file:
            values = np.asarray(file.get_slice(self.key)[start:stop], np.float32)
        if not np.isfinite(values).all():
            raise LatechunkError(f"the tensor {self.key} in {self.file} contains NaN or infinity")
        return (
            values + self.lora_factors[0][start:stop] @ self.lora_factors[1]
            if self.lora_factors
            else values
        )


class Checkpoint:
    """A local directory or a Hub model. Weights are downloaded only when they are first needed.

    `document_prefix` and `query_prefix` override the prefixes that the checkpoint declares.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        adapter: str | None = None,
        document_prefix: str | None = None,
        query_prefix: str | None = None,
    ) -> None:
        self.adapter = adapter
        self.document_prefix, self.query_prefix = document_prefix, query_prefix
        self._on_hub = not Path(model).is_dir()
        if self._on_hub:
            self.source = str(model)
            self.directory = _download_snapshot(self.source, revision, _METADATA_PATTERNS)
            self.revision: str | None = self.directory.name
        else:
            self.directory = Path(model).resolve()
            self.source, self.revision = str(self.directory), None
        self.config: dict[str, Any] = self.read_json("config.json")

    @classmethod
    def from_manifest(cls, manifest: Manifest, model_override: str | None) -> Self:
        """Return the source checkpoint of `manifest`, or `model_override` if that is given."""
        revision = None if model_override else manifest.revision
        checkpoint = cls(model_override or manifest.source, revision, manifest.adapter)
        if manifest.has_prefix_overrides:
            checkpoint.document_prefix = manifest.text_format.document_prefix
            checkpoint.query_prefix = manifest.text_format.query_prefix
        return checkpoint

    def matches_model_id(self, hub_pattern: str, config_pattern: str) -> bool:
        """Return whether the Hub id or config.json's `_name_or_path` matches its pattern."""
        candidates = [(config_pattern, str(self.config.get("_name_or_path")))]
        if self._on_hub:
            candidates.append((hub_pattern, self.source))
        return any(re.fullmatch(pattern, name, re.IGNORECASE) for pattern, name in candidates)

    def has_file(self, name: str) -> bool:
        return (self.directory / name).is_file()

    def read_text(self, name: str) -> str:
        if not self.has_file(name):
            raise LatechunkError(f"{self.source} has no {name}")
        return (self.directory / name).read_text(encoding="utf-8-sig")

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self.read_text(name))
        except ValueError as error:
            raise LatechunkError(f"{self.directory / name} is not valid JSON: {error}") from error

    @cached_property
    def weights(self) -> dict[str, Weight]:
        index_name = "model.safetensors.index.json"
        file_names = ["model.safetensors"]
        if self.has_file(index_name):
            file_names = sorted(set(self.read_json(index_name)["weight_map"].values()))
        if self._on_hub:
            _download_snapshot(self.source, self.revision, [*file_names, _HEAD_FILE])
        if self.has_file(_HEAD_FILE) and _HEAD_FILE not in file_names:
            file_names.insert(0, _HEAD_FILE)  # first, so that an indexed tensor has precedence
        return {
            weight.name: weight for name in file_names for weight in self._list_file_weights(name)
        }

    def validate_tensors(
        self, expected: Mapping[str, Shape], is_unused: Callable[[str], bool]
    ) -> None:
        """Raise unless the tensors, except those that `is_unused` accepts, match `expected`."""
        actual = {
            name: weight.shape for name, weight in self.weights.items() if not is_unused(name)
        }
        problems = [f"the tensor {name} is missing" for name in expected if name not in actual]
        problems += [f"the tensor {name} is unexpected" for name in actual if name not in expected]
        problems += [
            f"the tensor {name} has shape {list(shape)}, expected {list(expected[name])}"
            for name, shape in actual.items()
            if expected.get(name, shape) != shape
        ]
        if problems:
            suffix = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise LatechunkError(
                f"{self.source} does not match its config.json: {'; '.join(problems[:3])}{suffix}"
            )

    def _list_file_weights(self, name: str) -> list[Weight]:
        path = self.directory / name
        if not self.has_file(name):
            raise LatechunkError(f"{self.source} has no {name}. Only safetensors weights are read.")
        try:
            with safe_open(path, "numpy") as file:
                keys = file.keys()  # older BERT checkpoints also store a position_ids buffer
                slices = {key: file.get_slice(key) for key in keys if "position_ids" not in key}
        except SafetensorError as error:
            raise LatechunkError(f"{path} is truncated or damaged: {error}") from error
        for key, tensor in slices.items():
            if tensor.get_dtype() not in ("F32", "F16", "BF16"):
                raise LatechunkError(
                    f"the tensor {key} in {path} has dtype {tensor.get_dtype()}, "
                    "expected F32, F16 or BF16"
                )
        return [Weight(key, tuple(tensor.get_shape()), path, key) for key, tensor in slices.items()]


def _download_snapshot(model_id: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        with open_tqdm_class() as tqdm_class:
            directory = huggingface_hub.snapshot_download(
                model_id, revision=revision, allow_patterns=patterns, tqdm_class=tqdm_class
            )
        return Path(directory)
    except Exception as error:  # huggingface_hub also propagates its HTTP library's errors
        reason = " ".join(str(error).split())  # the cause, such as a gated model, is on later lines
        raise LatechunkError(
            f"{model_id} is not a directory, and its download from the Hub failed: {reason}"
        ) from error
