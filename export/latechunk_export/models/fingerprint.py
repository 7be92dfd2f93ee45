"""The fingerprint of a vector space: equal exactly when two bundles' vectors are comparable."""

import hashlib
import json

from latechunk.utils.progress import track_progress
from latechunk_export.checkpoint import Checkpoint
from latechunk_export.models.base import Architecture
from latechunk_export.models.sentence_transformers import get_tokenizer_overrides


def compute_fingerprint(
    checkpoint: Checkpoint, architecture: Architecture, layer_repeats: int, progress: bool
) -> str:
    """Hash the weights and tokenizer of `checkpoint`, `architecture` and `layer_repeats`.

    Sharding, the stored dtype and JSON formatting do not affect the result.
    """
    tokenizer = checkpoint.read_json("tokenizer.json") | {"truncation": None, "padding": None}
    tokenizer |= get_tokenizer_overrides(checkpoint)
    settings = json.dumps(
        [architecture.describe_vector_space(), layer_repeats, tokenizer], sort_keys=True
    )
    digest = hashlib.sha256(settings.encode())
    for name in track_progress(
        sorted(architecture.list_tensors()), "Reading", unit="tensor", enabled=progress
    ):
        digest.update(name.encode())
        for block in checkpoint.weights[name].iter_row_blocks():
            digest.update(block.data)
    return digest.hexdigest()
