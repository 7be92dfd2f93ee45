"""Map a checkpoint's `model_type` to its architecture."""

from dataclasses import replace

from latechunk.errors import LatechunkError
from latechunk_export.checkpoint import Checkpoint
from latechunk_export.models.base import Architecture
from latechunk_export.models.bert import Bert, XlmRoberta
from latechunk_export.models.jina_v3 import JinaV3
from latechunk_export.models.ministral3 import Ministral3
from latechunk_export.models.modernbert import ModernBert
from latechunk_export.models.qwen3 import Qwen3
from latechunk_export.models.qwen3_5 import Qwen35
from latechunk_export.models.sentence_transformers import validate_mean_pooling

_ARCHITECTURES: list[type[Architecture]] = [
    Qwen35,
    ModernBert,
    Qwen3,
    Ministral3,
    Bert,
    XlmRoberta,
    JinaV3,
]


def detect_architecture(checkpoint: Checkpoint) -> Architecture:
    """Return the architecture of `checkpoint`, with its prefix overrides applied."""
    by_model_type = {cls.model_type: cls for cls in _ARCHITECTURES}
    config = checkpoint.config
    # Jina's config has the model_type of XLM-RoBERTa, or none.
    model_type = JinaV3.model_type if "lora_adaptations" in config else config.get("model_type")
    if model_type not in by_model_type:
        validate_mean_pooling(checkpoint)  # unsupported pooling is the more informative error
        raise LatechunkError(
            f"{checkpoint.source} has the unsupported model_type={model_type!r}. Supported: "
            + ", ".join(by_model_type)
        )
    if checkpoint.adapter and model_type != JinaV3.model_type:
        raise LatechunkError(f"{checkpoint.source} has no LoRA adapters: remove --adapter")
    try:
        architecture = by_model_type[model_type].from_config(checkpoint)
    except KeyError as error:
        raise LatechunkError(f"the config of {checkpoint.source} lacks the key {error}") from error
    text_format = architecture.text_format
    if checkpoint.document_prefix is not None:
        text_format = replace(text_format, document_prefix=checkpoint.document_prefix)
    if checkpoint.query_prefix is not None:
        text_format = replace(text_format, query_prefix=checkpoint.query_prefix)
    return replace(architecture, text_format=text_format)
