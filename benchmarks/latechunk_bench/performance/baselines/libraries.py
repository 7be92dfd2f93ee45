"""Baselines that compute the same chunk vectors with other libraries, at their best settings."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from latechunk_bench.performance.baselines.protocol import BenchmarkRequest
from latechunk_bench.timing import measure_seconds

Encode = Callable[[list[Any]], Sequence[torch.Tensor]]
"""Returns the hidden states for a batch of inputs."""

_BATCH_SIZES = (1, 8, 32)
_TUNING_TOKENS = {"cpu": 2048, "cuda": 32_768}


class PooledBaseline:
    """Batches a request's sequences by length, to minimize padding, and mean-pools each span."""

    def __init__(
        self,
        encode: Encode,
        convert_ids: Callable[[list[int]], Any] = torch.tensor,
        projection: torch.Tensor | None = None,
        device: str = "cpu",
    ) -> None:
        self._device = torch.device(device)
        self._encode = encode
        self._convert_ids = convert_ids
        self._projection = projection
        self._batch_size = 1

    def prepare(self, requests: list[BenchmarkRequest]) -> list[Any]:
        prepared = [
            [
                sequence | {"input": self._convert_ids(sequence["ids"])}
                for sequence in request["sequences"]
            ]
            for request in requests
        ]
        # Warm up. GPU kernels autotune on their first launch, so they need the full length.
        warmup_ids = prepared[0][0]["ids"][: 16 if self._device.type == "cpu" else None]
        self.embed([{"ids": warmup_ids, "spans": [(0, 1)], "input": self._convert_ids(warmup_ids)}])
        # Tune on sequences of adjacent lengths from the median, like a real batch.
        by_length = sorted(prepared[0], key=lambda sequence: len(sequence["ids"]))
        middle = len(by_length) // 2
        sample_size = min(
            _TUNING_TOKENS[self._device.type] // len(by_length[middle]["ids"]), max(_BATCH_SIZES)
        )
        sample = by_length[middle : middle + sample_size]
        sizes = [size for size in _BATCH_SIZES if size <= len(sample)]
        self._batch_size = (
            min(sizes, key=lambda n: self._time_batch_size(sample, n)) if len(sizes) > 1 else 1
        )
        return prepared

    @torch.inference_mode()
    def embed(self, prepared: list[dict[str, Any]]) -> Any:
        order = sorted(range(len(prepared)), key=lambda index: len(prepared[index]["ids"]))
        means = {}
        for start in range(0, len(order), self._batch_size):
            batch = order[start : start + self._batch_size]
            hidden_states = self._encode([prepared[index]["input"] for index in batch])
            for index, x in zip(batch, hidden_states, strict=True):
                starts, ends = torch.tensor(prepared[index]["spans"], device=x.device).T
                prefix_sums = torch.nn.functional.pad(
                    x.cumsum(0, dtype=torch.float32), (0, 0, 1, 0)
                )
                lengths = (ends - starts).clamp(min=1)  # an empty span pools to zeros
                means[index] = (prefix_sums[ends] - prefix_sums[starts]) / lengths[:, None]
        pooled = torch.cat([means[index] for index in range(len(prepared))])
        if self._projection is not None:
            pooled = torch.round(127 * torch.tanh(pooled @ self._projection.T))
        return np.asarray(pooled.cpu())

    def _time_batch_size(self, sample: list[dict[str, Any]], batch_size: int) -> float:
        self._batch_size = batch_size
        return measure_seconds(lambda: self.embed(sample))


def load_baseline(
    name: str,
    checkpoint: str,
    temp_directory: str,
    threads: int,
    devices: list[str],
    layer_repeats: int,
    adapter: str | None,
    window: int,
    **_: Any,
) -> PooledBaseline:
    """Load the baseline `name` from the directory `checkpoint`."""
    torch.set_num_threads(threads)
    if name == "sentence-transformers":
        return _load_sentence_transformers(checkpoint, window)
    if name.startswith("optimum"):
        return _load_optimum(
            checkpoint, Path(temp_directory), threads, is_int8=name.endswith("int8")
        )
    return _load_transformers(checkpoint, adapter, name, [*devices, "cpu"][0], layer_repeats)


def _create_padded_encoder(model: Any, always_mask: bool = False) -> Encode:
    def encode(sequences: list[torch.Tensor]) -> Any:
        ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        # Without a mask, torch selects its fastest attention kernel.
        attention_mask = mask.long().to(model.device) if always_mask or not mask.all() else None
        return model(
            input_ids=ids.to(model.device), attention_mask=attention_mask
        ).last_hidden_state

    return encode


def _load_transformers(
    model_directory: str, adapter: str | None, name: str, device: str, layer_repeats: int
) -> PooledBaseline:
    from latechunk_bench.reference.model import ReferenceModel
    from latechunk_export.checkpoint import Checkpoint

    # The input is token ids, so the checkpoint's prompts need no resolving.
    checkpoint = Checkpoint(model_directory, adapter=adapter, document_prefix="", query_prefix="")
    model = ReferenceModel(checkpoint).load_whole_model()
    if name == "transformers-bf16":
        for parameter in model.parameters():  # RoPE buffers stay fp32, as in from_pretrained
            parameter.data = parameter.data.bfloat16()
    elif name == "torch-int8":
        quantization: Any = torch.ao.quantization
        per_channel = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
        quantization.quantize_dynamic(model, per_channel, inplace=True)
    head_weight = checkpoint.weights.get("contextual_projection.weight")
    model.to(device)
    layers = model.layers if hasattr(model, "layers") else model.encoder.layer
    layers.extend([deepcopy(layer) for layer in [*layers] * (layer_repeats - 1)])
    model.config.num_hidden_layers = len(layers)
    if layer_types := getattr(model.config, "layer_types", None):
        model.config.layer_types = layer_types * layer_repeats
    if device != "cpu" and name == "transformers-bf16" and find_spec("flash_attn_interface"):
        model.set_attn_implementation("flash_attention_3")
    projection = torch.from_numpy(head_weight.read()).to(device) if head_weight else None
    return PooledBaseline(_create_padded_encoder(model), projection=projection, device=device)


def _load_sentence_transformers(model_directory: str, window: int) -> PooledBaseline:
    from sentence_transformers import SentenceTransformer

    model: Any = SentenceTransformer(model_directory, device="cpu")
    model.max_seq_length, model.default_prompt_name = window, None  # the ids include the prefix
    return PooledBaseline(
        lambda texts: model.encode(texts, batch_size=len(texts), output_value="token_embeddings"),
        convert_ids=lambda ids: model.tokenizer.decode(ids, skip_special_tokens=True),
    )


def _load_optimum(
    model_directory: str, temp_directory: Path, threads: int, is_int8: bool
) -> PooledBaseline:
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from optimum.onnxruntime import ORTModelForFeatureExtraction

    export_directory, name = temp_directory / "optimum", "int8.onnx" if is_int8 else "model.onnx"
    if not export_directory.exists():
        ORTModelForFeatureExtraction.from_pretrained(model_directory, export=True).save_pretrained(
            export_directory
        )
    if not (export_directory / name).exists():
        # Without VNNI, 8-bit weights can saturate, so ONNX Runtime recommends 7 bits.
        reduce_range = "vnni" not in Path("/proc/cpuinfo").read_text()
        quantize_dynamic(
            export_directory / "model.onnx",
            export_directory / name,
            per_channel=True,
            reduce_range=reduce_range,
            weight_type=QuantType.QInt8,
            op_types_to_quantize=["MatMul"],
        )
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = threads
    session_options.add_session_config_entry("session.force_spinning_stop", "1")
    model = ORTModelForFeatureExtraction.from_pretrained(
        export_directory, file_name=name, session_options=session_options
    )
    return PooledBaseline(_create_padded_encoder(model, always_mask=True))
