"""The reference model, built on transformers' model classes.

Tokenization, span selection and the head are deliberately reimplemented here, independently of the
runtime, so that a bug in either implementation shows as a difference.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
import transformers

from latechunk.core.batch import TokenSequence
from latechunk.utils.array_types import FloatArray
from latechunk_bench.reference.transformers_models import create_transformers_model
from latechunk_export.checkpoint import Checkpoint
from latechunk_export.models.registry import detect_architecture


class ReferenceModel:
    """Runs `checkpoint` in fp32, with its layer stack applied `layer_repeats` times."""

    def __init__(
        self, checkpoint: Checkpoint, progress: bool = False, layer_repeats: int = 1
    ) -> None:
        architecture = detect_architecture(checkpoint)
        checkpoint.validate_tensors(architecture.list_tensors(), architecture.is_unused_tensor)
        self._model = create_transformers_model(
            architecture.model_type, checkpoint, layer_repeats, progress
        )
        self._text_format, self._head = architecture.text_format, architecture.head
        self._projection = checkpoint.weights.get("contextual_projection.weight")
        self._tokenizer = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_object=tokenizers.Tokenizer.from_str(
                architecture.build_tokenizer_json(checkpoint)
            ),
            split_special_tokens=True,
        )

    def encode_document(self, chunks: Sequence[str]) -> TokenSequence:
        """Tokenize the joined `chunks`, and return the token span of each."""
        text, chunk_ranges = self._text_format.document_prefix, []
        for index, chunk in enumerate(chunks):
            if self._text_format.separator is not None:
                text += self._text_format.separator if index else ""
            elif any(chunks[:index]) and chunk and not (text[-1].isspace() or chunk[0].isspace()):
                text += " "
            chunk_ranges.append((len(text), len(text) + len(chunk)))
            text += chunk
        encoding = self._tokenize_text(text)
        if self._text_format.separator is None and len(chunks) == 1 and chunks[0]:
            ids = np.array(encoding["input_ids"])
            return TokenSequence(ids, np.array([[0, len(ids)]]))
        token_starts, token_ends = np.array(encoding["offset_mapping"]).reshape(-1, 2).T
        spans = []
        for start, end in chunk_ranges:
            selected = np.flatnonzero(
                (token_ends > token_starts) & (token_starts < end) & (token_ends > start)
            )
            spans.append(
                (selected[0], selected[-1] + 1) if end > start and len(selected) else (0, 0)
            )
        return TokenSequence(np.array(encoding["input_ids"]), np.array(spans).reshape(-1, 2))

    def encode_query(self, text: str) -> TokenSequence:
        """Tokenize `text` with the query prefix, as a single span."""
        ids = self._tokenize_text(self._text_format.query_prefix + text)["input_ids"]
        if self._text_format.query_token:
            ids = [self._tokenizer.convert_tokens_to_ids(self._text_format.query_token), *ids]
        return TokenSequence(np.array(ids), np.array([[0, len(ids)]]))

    def compute_pooled(self, sequences: Sequence[TokenSequence]) -> list[FloatArray]:
        """Return the pooled and projected value of each span, before `tanh` and rounding."""
        results = []
        for sequence, hidden_states in zip(
            sequences, self.compute_hidden_states(sequences), strict=True
        ):
            means = np.zeros((len(sequence.spans), hidden_states.shape[1]), np.float32)
            for row, (start, end) in enumerate(sequence.spans):
                if end > start:
                    means[row] = hidden_states[start:end].mean(axis=0)
            results.append(means)
        if self._projection:
            projection = self._projection.read()
            return [means @ projection.T for means in results]
        return results

    def compute_vectors(self, sequences: Sequence[TokenSequence]) -> list[FloatArray]:
        """Return the unnormalized output vectors of `sequences`."""
        pooled = self.compute_pooled(sequences)
        return [np.rint(127 * np.tanh(y)) for y in pooled] if self._head == "tanh" else pooled

    def compute_hidden_states(self, sequences: Sequence[TokenSequence]) -> list[FloatArray]:
        """Return the hidden states of `sequences` after the final norm."""
        return self._model.compute_hidden_states([sequence.ids for sequence in sequences])

    def load_whole_model(self) -> Any:
        """Return the transformers model with all of its weights in memory."""
        return self._model.load_whole_model()

    def _tokenize_text(self, text: str) -> Any:
        special_tokens = self._text_format.special_tokens
        return self._tokenizer(text, add_special_tokens=special_tokens, return_offsets_mapping=True)
