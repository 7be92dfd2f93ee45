"""Read a sentence-transformers checkpoint's pooling, prefixes and sequence length."""

from typing import Any

from latechunk.errors import LatechunkError
from latechunk.text.tokenizer import TextFormat
from latechunk_export.checkpoint import Checkpoint
from latechunk_export.models.prefixes import resolve_prefixes


def validate_mean_pooling(
    checkpoint: Checkpoint, *, require_declaration: bool = False, head_module: str = "Normalize"
) -> None:
    """Reject `checkpoint` unless it was trained with mean pooling, which late chunking needs.

    Args:
        require_declaration: Reject a checkpoint without modules.json. For architectures whose
            checkpoints are mostly not embedding models.
        head_module: The module type that may follow the pooling.
    """
    if not checkpoint.has_file("modules.json"):
        if require_declaration or "ForMaskedLM" in str(checkpoint.config.get("architectures")):
            raise LatechunkError(
                f"{checkpoint.source} has no modules.json, so nothing shows that it was trained "
                "with mean pooling over all tokens, which late chunking needs"
            )
        return
    for module in checkpoint.read_json("modules.json"):
        module_type = module["type"].rpartition(".")[2]
        if module_type not in ("Transformer", "Pooling", head_module):
            raise LatechunkError(
                f"{checkpoint.source} has a {module_type} module, which is not supported"
            )
        if module_type == "Pooling":
            pooling = checkpoint.read_json(f"{module['path']}/config.json")
            modes = [
                key
                for key, enabled in pooling.items()
                if key.startswith("pooling_mode_") and enabled
            ]
            is_mean = modes == ["pooling_mode_mean_tokens"] or pooling.get("pooling_mode") == "mean"
            if not is_mean or not pooling.get("include_prompt", True):
                raise LatechunkError(
                    f"{checkpoint.source} was not trained with mean pooling over all tokens, "
                    f"which late chunking needs: see its {module['path']}/config.json"
                )


def read_trained_window(checkpoint: Checkpoint, max_position: int) -> int:
    """Return the `max_seq_length` of `checkpoint`, capped at `max_position`."""
    max_seq_length = _read_transformer_config(checkpoint).get("max_seq_length")
    return int(min(max_seq_length or max_position, max_position))


def read_text_format(checkpoint: Checkpoint) -> TextFormat:
    """Return the prefixes of `checkpoint`, with special tokens enabled."""
    return TextFormat(*resolve_prefixes(checkpoint), special_tokens=True)


def get_tokenizer_overrides(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the entries of tokenizer.json that `do_lower_case` replaces, if it is set."""
    if not _read_transformer_config(checkpoint).get("do_lower_case"):
        return {}
    normalizer = checkpoint.read_json("tokenizer.json").get("normalizer")
    normalizers = [{"type": "Lowercase"}, *([normalizer] if normalizer else [])]
    return {"normalizer": {"type": "Sequence", "normalizers": normalizers}}


def _read_transformer_config(checkpoint: Checkpoint) -> Any:
    name = "sentence_bert_config.json"
    return checkpoint.read_json(name) if checkpoint.has_file(name) else {}
