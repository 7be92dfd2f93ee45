"""vLLM 0.36 as a pooling model, in bf16 or FP8. Its environment need not have latechunk.

Its late chunking takes only fixed-size chunks, so it returns one mean per sequence, which is less
computation. It cannot read the 9B's layout or repeat layers, so in those cases it runs the same
architecture with its dummy weights.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from latechunk_bench.performance.baselines.protocol import BenchmarkRequest

# `fp8` reads only checkpoints that are already quantized. This one quantizes at load, with a scale
# per token for activations.
_ONLINE_FP8 = "fp8_per_tensor"
_MIN_BATCH_TOKENS = 16_384  # vLLM's own default on an H100
# By default, vLLM allocates all free memory, which the other baselines need. This holds the
# DeltaNet states of about 160 sequences of the 9B.
_KV_CACHE_BYTES = 8 * 2**30
_MIN_FREE_MEMORY_FRACTION = 0.1  # with a fixed cache size, only checked at startup


class VllmBaseline:
    def __init__(
        self,
        name: str,
        checkpoint: str,
        temp_directory: str,
        layer_repeats: int,
        window: int,
        devices: list[str],
        **_: Any,
    ) -> None:
        _configure_environment(devices)
        from vllm import LLM
        from vllm.config import PoolerConfig

        model_directory, load_format = Path(checkpoint), "auto"
        config = json.loads((model_directory / "config.json").read_bytes())
        if "text_config" in config or layer_repeats > 1:
            model_directory, load_format = Path(temp_directory, f"{name}-config"), "dummy"
            model_directory.mkdir(exist_ok=True)
            (model_directory / "config.json").write_text(
                json.dumps(_build_config(config, layer_repeats))
            )
        self._llm = LLM(
            str(model_directory),
            runner="pooling",
            convert="embed",
            pooler_config=PoolerConfig(seq_pooling_type="MEAN"),
            dtype="bfloat16",
            quantization=_ONLINE_FP8 if name == "vllm-fp8" else None,
            load_format=load_format,
            skip_tokenizer_init=True,
            max_model_len=window,
            max_num_batched_tokens=max(window, _MIN_BATCH_TOKENS),
            enable_prefix_caching=False,  # repeats of a workload would come from its cache
            kv_cache_memory_bytes=_KV_CACHE_BYTES,
            gpu_memory_utilization=_MIN_FREE_MEMORY_FRACTION,
        )

    def prepare(self, requests: list[BenchmarkRequest]) -> list[Any]:
        prepared = [
            [{"prompt_token_ids": sequence["ids"]} for sequence in request["sequences"]]
            for request in requests
        ]
        self.embed(prepared[0])
        return prepared

    def embed(self, prepared: Any) -> Any:
        results = self._llm.encode(prepared, pooling_task="embed", use_tqdm=False)
        return np.stack([result.outputs.data.float().cpu().numpy() for result in results])


def _build_config(config: dict[str, Any], layer_repeats: int) -> dict[str, Any]:
    """Return the backbone's config at full depth. The 9B's `is_causal: false` is preserved."""
    if "text_config" in config:
        config = config["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]}
    depth_keys = config.keys() & {"layer_types", "num_hidden_layers"}
    return config | {key: config[key] * layer_repeats for key in depth_keys}


def _configure_environment(devices: list[str]) -> None:
    """Set the variables that vLLM reads at import, and expose only the first of `devices`."""
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    # A sentence-transformers `max_seq_length` can be below the model's own number of positions.
    os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    # The environment is not activated, and JIT-compiled kernels need its `ninja`.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if devices and devices[0].startswith("cuda:"):
        index = int(devices[0].removeprefix("cuda:"))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
