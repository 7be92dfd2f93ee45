"""Load a checkpoint into transformers' classes. `from_pretrained` lacks some of the layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from latechunk.utils.array_types import FloatArray, IndexArray
from latechunk.utils.progress import track_progress
from latechunk_export.checkpoint import Checkpoint

_PRE_NORM_CLASSES = {
    "pplx_contextual_qwen3_5": "Qwen3_5Text",
    "modernbert": "ModernBert",
    "bidirectional_pplx_qwen3": "Qwen3",
    "ministral3": "Ministral3",
}
_POST_NORM_CLASSES = {
    "bert": "Bert",
    "xlm-roberta": "XLMRoberta",
    "jina-embeddings-v3": "JinaEmbeddingsV3",
}

# Maps fragments of transformers' tensor names to those in Jina's checkpoint.
_JINA_NAMES = {
    "embeddings.LayerNorm": "emb_ln",
    "layers.": "encoder.layers.",
    "self_attn.o_proj": "mixer.out_proj",
    **{f"self_attn.{name}_proj": "mixer.Wqkv" for name in "qkv"},
    "post_attention_layernorm": "norm1",
    "post_mlp_layernorm": "norm2",
}


def create_transformers_model(
    model_type: str, checkpoint: Checkpoint, layer_repeats: int, progress: bool
) -> "TransformersModel":
    """Return the runner for `checkpoint`, whose architecture is `model_type`."""
    if model_type in _PRE_NORM_CLASSES:
        return LayerwiseModel(_PRE_NORM_CLASSES[model_type], checkpoint, layer_repeats, progress)
    return TransformersModel(_POST_NORM_CLASSES[model_type], checkpoint, layer_repeats, progress)


@dataclass
class TransformersModel:
    """Runs `checkpoint` with the transformers classes whose names start with `class_prefix`."""

    class_prefix: str
    checkpoint: Checkpoint
    layer_repeats: int
    progress: bool

    def load_whole_model(self) -> Any:
        model = self._create_empty_model()
        self._load_weights(model, "")
        return model

    @torch.inference_mode()
    def compute_hidden_states(self, sequences: Sequence[IndexArray]) -> list[FloatArray]:
        model = self.load_whole_model()
        layers = model.layers if self.checkpoint.adapter else model.encoder.layer
        layers.extend(list(layers) * (self.layer_repeats - 1))
        model.config.num_hidden_layers = len(layers)
        steps = track_progress(sequences, "Reference", enabled=self.progress)
        return [model(torch.from_numpy(ids)[None]).last_hidden_state[0].numpy() for ids in steps]

    def _create_empty_model(self) -> Any:
        config_values = dict(self.checkpoint.config)
        if self.checkpoint.adapter:
            config_values["rope_theta"] = config_values["rotary_emb_base"]
        return self._instantiate_model(config_values, add_pooling_layer=False)

    def _instantiate_model(self, config_values: dict[str, Any], **model_kwargs: Any) -> Any:
        config = getattr(transformers, f"{self.class_prefix}Config")(**config_values)
        return getattr(transformers, f"{self.class_prefix}Model")(config, **model_kwargs).eval()

    def _load_weights(self, module: torch.nn.Module, prefix: str) -> None:
        state = {
            key: torch.from_numpy(self._read_tensor(prefix + key)) for key in module.state_dict()
        }
        module.load_state_dict(state, strict=True, assign=True)

    def _read_tensor(self, key: str) -> FloatArray:
        checkpoint = self.checkpoint
        if checkpoint.adapter:
            return _read_jina_tensor(checkpoint, key)
        prefix = "language_model." if "text_config" in checkpoint.config else ""
        return checkpoint.weights[prefix + key].read()


class LayerwiseModel(TransformersModel):
    """Keeps the weights of one layer in memory at a time."""

    @torch.inference_mode()
    def compute_hidden_states(self, sequences: Sequence[IndexArray]) -> list[FloatArray]:
        model = self._create_empty_model()
        layers = model.layers
        recorders = [_InputRecorder(getattr(layer, "attention_type", None)) for layer in layers]
        model.layers = torch.nn.ModuleList(recorders)
        self._load_weights(model, "")
        # Record the embeddings, masks and positions that the model passes to each layer.
        for sequence in sequences:
            ids = torch.from_numpy(sequence)[None]
            model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        norm = model.final_norm if self.class_prefix == "ModernBert" else model.norm
        del model

        hidden_states = [x for x, _ in recorders[0].inputs]
        steps = [*enumerate(zip(layers, recorders, strict=True))] * self.layer_repeats
        for index, (layer, recorder) in track_progress(steps, "Reference", enabled=self.progress):
            self._load_weights(layer, f"layers.{index}.")
            hidden_states = [
                layer(x, **kwargs)
                for x, (_, kwargs) in zip(hidden_states, recorder.inputs, strict=True)
            ]
            layer.to("meta")
        return [norm(x)[0].numpy() for x in hidden_states]

    def _create_empty_model(self) -> Any:
        config_values = self.checkpoint.config.get("text_config", self.checkpoint.config)
        if self.class_prefix == "Qwen3":  # the publisher's subclass does the same
            config_values = config_values | {"is_causal": False}
        with torch.device("meta"):
            model = self._instantiate_model(config_values)
        model.rotary_emb = type(model.rotary_emb)(model.config)
        return model


class _InputRecorder(torch.nn.Module):
    """Replaces a layer, and records the arguments of each call to it."""

    def __init__(self, attention_type: str | None) -> None:
        super().__init__()
        self.attention_type = attention_type  # ModernBERT selects each layer's mask by this
        self.inputs: list[tuple[torch.Tensor, dict[str, Any]]] = []

    def forward(self, hidden_states: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        self.inputs.append((hidden_states, kwargs))
        return hidden_states


def _read_jina_tensor(checkpoint: Checkpoint, key: str) -> FloatArray:
    """Read transformers' tensor `key` from a Jina checkpoint, with its LoRA adapter merged."""
    name, config, weights = key, checkpoint.config, checkpoint.weights
    for transformers_name, jina_name in _JINA_NAMES.items():
        name = name.replace(transformers_name, jina_name)
    name = f"roberta.{name}"
    if name in weights:
        values = weights[name].read()
    else:
        stem = name.replace(".weight", ".parametrizations.weight")
        adapter_index = config["lora_adaptations"].index(checkpoint.adapter)
        lora_a, lora_b = (weights[f"{stem}.0.lora_{side}"].read()[adapter_index] for side in "AB")
        delta = (lora_a @ lora_b if "embeddings" in name else lora_b @ lora_a) * config[
            "lora_alpha"
        ]
        values = weights[f"{stem}.original"].read() + delta / config["lora_rank"]
    if "Wqkv" in name:
        return np.split(values, 3)["qkv".index(key.partition("_proj")[0][-1])]
    return values
