"""Write a stand-in checkpoint, one block of rows at a time."""

import json
import math
import operator
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from latechunk.errors import LatechunkError
from latechunk.utils.array_types import FloatArray
from latechunk.utils.atomic_write import list_files, write_atomically
from latechunk.utils.progress import track_progress
from latechunk.utils.system import count_usable_cores
from latechunk_export.checkpoint import Checkpoint, Shape
from latechunk_export.models.registry import detect_architecture
from latechunk_export.stand_in.configs import SHAPES, create_stand_in_config
from latechunk_export.stand_in.tokenizer import create_encoder_tokenizer, create_qwen_tokenizer
from latechunk_export.stand_in.values import generate_tensor_blocks

_DTYPES = {
    "float32": ("F32", np.dtype(np.float32)),
    "bfloat16": ("BF16", np.dtype(ml_dtypes.bfloat16)),
}
_SHARD_COUNT = 7
_HEAD_TENSOR = "contextual_projection.weight"
_PROMPTS = {
    "modernbert": {"document": "search_document: ", "query": "search_query: "},
    "ministral3": {"document": "passage: ", "query": "query: "},
}
_POOLING_DIRECTORY = "1_Pooling"
_MARKER_FILE = "stand_in.json"


def write_stand_in(
    output: str | os.PathLike[str],
    shape: str = "tiny",
    *,
    layers: int | None = None,
    seed: int = 0,
    outliers: bool = False,
    deltanet_outliers: bool = False,
    dtype: str = "float32",
    progress: bool = False,
    **sizes: Any,
) -> Path:
    """Write a random checkpoint in a real model's layout to the directory `output`.

    Args:
        shape: `tiny` or `9b` for the Qwen3.5 hybrid, or another of `configs.SHAPES`.
        layers: The layer count. Defaults to that of `shape`.
        seed: Determines every weight.
        outliers: Scale activations beyond the float16 range.
        deltanet_outliers: Add outlier channels to the input of DeltaNet's `out_proj`, which
            smoothing and rotation cannot remove.
        dtype: `float32` or `bfloat16`, on disk.
        sizes: Config values to replace, such as `hidden_size=256`.
    """
    if shape not in SHAPES:
        raise LatechunkError(f"shape={shape!r} is not one of: {', '.join(SHAPES)}")
    if dtype not in _DTYPES:
        raise LatechunkError(f"dtype={dtype!r} is not one of: {', '.join(_DTYPES)}")
    if layers is not None:
        if layers < 1:
            raise LatechunkError(f"layers={layers} must be at least 1")
        sizes["num_hidden_layers"] = layers
    config = create_stand_in_config(shape, sizes)
    if deltanet_outliers and "text_config" not in config:
        raise LatechunkError(f"deltanet_outliers needs DeltaNet layers: shape={shape!r} has none")
    value_options: dict[str, Any] = {
        "seed": seed,
        "outliers": outliers,
        "deltanet_outliers": deltanet_outliers,
    }

    with write_atomically(Path(output), _list_stand_in_files) as directory:
        _write_json(directory / "config.json", config)
        _write_json(directory / _MARKER_FILE, {"shape": shape, **value_options})
        if config["model_type"] in ("bert", "xlm-roberta"):
            _declare_mean_pooling(directory, config["hidden_size"])
        adapter = next(iter(config.get("lora_adaptations", [])), None)
        architecture = detect_architecture(Checkpoint(directory, adapter=adapter))
        tokenizer = (
            create_qwen_tokenizer()
            if architecture.text_format.separator
            else create_encoder_tokenizer()
        )
        files = {"model.safetensors": architecture.list_tensors()}
        if "text_config" in config:
            files = _shard_tensors(architecture.list_tensors())
            weight_map = {name: file for file, shard in files.items() for name in shard}
            _write_json(directory / "model.safetensors.index.json", {"weight_map": weight_map})
        if not architecture.text_format.separator:
            tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
            _write_json(directory / "tokenizer_config.json", tokenizer_config)
        if prompts := _PROMPTS.get(config["model_type"]):
            _write_json(directory / "config_sentence_transformers.json", {"prompts": prompts})
        tokenizer.save(str(directory / "tokenizer.json"))
        generate_blocks = partial(generate_tensor_blocks, **value_options)
        writers = [
            writer
            for file, shard in files.items()
            for writer in _create_safetensors(directory / file, shard, dtype, generate_blocks)
        ]
        with ThreadPoolExecutor(count_usable_cores()) as executor:
            results = executor.map(operator.call, writers)
            list(
                track_progress(
                    results, "Writing", total=len(writers), unit="tensor", enabled=progress
                )
            )
    return Path(output)


def _list_stand_in_files(directory: Path) -> set[str]:
    names = list_files(directory) if (directory / _MARKER_FILE).exists() else []
    top_level_files = (
        name for name in names if "/" not in name and name.endswith((".json", ".safetensors"))
    )
    return {
        *top_level_files,
        *(name for name in names if name == f"{_POOLING_DIRECTORY}/config.json"),
    }


def _declare_mean_pooling(directory: Path, embedding_dim: int) -> None:
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{module_type}",
        }
        for index, (path, module_type) in enumerate(
            [("", "Transformer"), (_POOLING_DIRECTORY, "Pooling")]
        )
    ]
    _write_json(directory / "modules.json", modules)
    (directory / _POOLING_DIRECTORY).mkdir()
    pooling = {"word_embedding_dimension": embedding_dim, "pooling_mode_mean_tokens": True}
    _write_json(directory / _POOLING_DIRECTORY / "config.json", pooling)


def _shard_tensors(tensors: dict[str, Shape]) -> dict[str, dict[str, Shape]]:
    """Shard as published: layers span shards, the head has its own file, a vision tensor stays."""
    backbone = [item for item in tensors.items() if item[0] != _HEAD_TENSOR]
    backbone.append(("visual.merger.norm.weight", (1152,)))
    boundaries = [len(backbone) * index // _SHARD_COUNT for index in range(_SHARD_COUNT + 1)]
    return {
        f"model-{index + 1:05}-of-{_SHARD_COUNT:05}.safetensors": dict(backbone[start:stop])
        for index, (start, stop) in enumerate(pairwise(boundaries))
    } | {"contextual_head.safetensors": {_HEAD_TENSOR: tensors[_HEAD_TENSOR]}}


def _create_safetensors(
    path: Path,
    tensors: dict[str, Shape],
    dtype: str,
    generate_blocks: Callable[[str, Shape], Iterable[FloatArray]],
) -> list[Callable[[], None]]:
    """Write the header, and return a writer for each tensor. They may run in parallel.

    The safetensors writer needs a whole shard in memory.
    """
    dtype_name, numpy_dtype = _DTYPES[dtype]
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, shape in tensors.items():
        end = start + math.prod(shape) * numpy_dtype.itemsize
        header[name] = {"dtype": dtype_name, "shape": shape, "data_offsets": [start, end]}
        start = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    data_offset = path.write_bytes(len(encoded).to_bytes(8, "little") + encoded)

    def write_tensor(name: str) -> None:
        with path.open("r+b") as file:
            file.seek(data_offset + header[name]["data_offsets"][0])
            for block in generate_blocks(name, tensors[name]):
                file.write(block.astype(numpy_dtype, copy=False).view(np.uint8).data)

    return [partial(write_tensor, name) for name in tensors]


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
