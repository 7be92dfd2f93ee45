"""Compare a model's vectors with reference vectors, by cosine and by ranking agreement."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from latechunk.bundle.manifest import Manifest
from latechunk.core.vectors import compute_cosines, normalize_vectors
from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder
from latechunk.text.chunking import split_sentences
from latechunk.utils.array_types import Array
from latechunk_export.calibration.datasets import CHECK_DIRECTORY, read_sample_texts
from latechunk_export.checkpoint import Checkpoint
from latechunk_export.models.registry import detect_architecture

if TYPE_CHECKING:
    from latechunk_bench.reference.model import ReferenceModel

FLOAT_MIN_COSINE = 0.99999
INT8_MEAN_COSINE = 0.999

_QUERY_COUNT = 8
_TOP_K = 10
_SINGLE_CHUNK_TEXTS = ("Yes", "The filters are replaced in spring.")


@dataclass(frozen=True)
class Reference:
    """Texts and their expected vectors. `source` describes what computed them."""

    source: str
    documents: list[list[str]]
    queries: list[str]
    chunk_vectors: Array
    query_vectors: Array


@dataclass(frozen=True)
class Comparison:
    source: str
    chunk_cosines: Array
    query_cosines: Array
    top1_agreement: float
    """The fraction of queries whose top-1 chunk matches the reference's."""
    top_k_overlap: float
    """The fraction of the reference's top-k chunks that are in the model's top-k."""
    criterion: str
    passed: bool

    def __str__(self) -> str:
        lines = [f"Compared with {self.source}:"]
        for name, values in (("chunks", self.chunk_cosines), ("queries", self.query_cosines)):
            if not len(values):
                continue
            lines.append(
                f"  {len(values):,} {name}: mean cosine {values.mean():.7f}, min {values.min():.7f}"
            )
        lines.append(
            f"  rankings: same top-1 chunk for {self.top1_agreement:.0%} of queries, "
            f"{self.top_k_overlap:.0%} top-{_TOP_K} overlap"
        )
        return "\n".join([*lines, f"{'PASSED' if self.passed else 'FAILED'}: {self.criterion}"])


def compute_transformers_reference(
    manifest: Manifest, model: str | None, paths: Sequence[Path] | None
) -> Reference:
    """Compute reference vectors with transformers for the bundle of `manifest`.

    The queries are prefixes of evenly spaced chunks.

    Args:
        model: The checkpoint, if it is not the one in `manifest`.
        paths: The documents. The default is the built-in check texts.
    """
    from latechunk_bench.reference.model import ReferenceModel  # torch takes seconds to import

    checkpoint = Checkpoint.from_manifest(manifest, model)
    source = f"transformers on {checkpoint.source}"
    expected_format = detect_architecture(checkpoint).text_format
    if expected_format.lacks_prefixes and not manifest.has_prefix_overrides:
        checkpoint.document_prefix = manifest.text_format.document_prefix
        checkpoint.query_prefix = manifest.text_format.query_prefix
        source += (
            f", which declares no prefixes (the bundle's: {manifest.text_format.format_prefixes()})"
        )
    elif expected_format.format_prefixes() != manifest.text_format.format_prefixes():
        raise LatechunkError(
            f"the bundle's prefixes are {manifest.text_format.format_prefixes()}, but "
            f"{checkpoint.source} declares {expected_format.format_prefixes()}: export it again"
        )
    reference_model = ReferenceModel(
        checkpoint, progress=True, layer_repeats=manifest.layer_repeats
    )
    documents = [
        split_sentences(text) for text in read_sample_texts(paths or [CHECK_DIRECTORY]) if text
    ]
    window = manifest.create_model_info("").long_window
    if not paths:  # the built-in texts are longer than BERT's window
        documents = [
            document
            for chunks in documents
            for document in _split_to_window(chunks, reference_model, window)
        ]
        documents += [[text] for text in _SINGLE_CHUNK_TEXTS]
    if not documents:
        raise LatechunkError("--text has no non-empty document")
    chunks = [chunk for document in documents for chunk in document]
    queries = [chunk.strip()[:60] for chunk in chunks[:: -(-len(chunks) // _QUERY_COUNT)]]
    sequences = [reference_model.encode_document(document) for document in documents]
    if (max_seqlen := max(len(sequence.ids) for sequence in sequences)) > window:
        raise LatechunkError(
            f"document length {max_seqlen:,} exceeds long_window={window:,} tokens: the reference "
            "model does not split documents into windows"
        )
    vectors = np.concatenate(
        reference_model.compute_vectors(
            sequences + [reference_model.encode_query(text) for text in queries]
        )
    )
    return Reference(source, documents, queries, vectors[: len(chunks)], vectors[len(chunks) :])


def _split_to_window(
    chunks: list[str], reference_model: "ReferenceModel", window: int
) -> list[list[str]]:
    """Bisect `chunks` until each document fits `window`. Drop a single chunk that does not."""
    if len(reference_model.encode_document(chunks).ids) <= window:
        return [chunks]
    halves = [chunks[: len(chunks) // 2], chunks[len(chunks) // 2 :]] if len(chunks) > 1 else []
    return [
        document for half in halves for document in _split_to_window(half, reference_model, window)
    ]


def read_reference(path: Path) -> Reference:
    """Read reference vectors from `path`, in the format that `docs/accuracy.md` defines."""
    try:
        content = json.loads(path.read_bytes())
        chunks = [np.array(rows, np.float32) for rows in content["document_vectors"]]
        queries = np.array(content["query_vectors"], np.float32).reshape(
            len(content["queries"]), -1
        )
        return Reference(
            str(path), content["documents"], content["queries"], np.concatenate(chunks), queries
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LatechunkError(f"{path} is not a file of reference vectors: {error!r}") from error


def compare_with_reference(
    model: BaseEmbedder, reference: Reference, min_cosine: float | None = None
) -> Comparison:
    """Embed the texts of `reference` with `model`, and compare the vectors.

    `min_cosine` overrides the threshold, which applies to the minimum cosine of a float model and
    to the mean cosine of an int8 model.
    """
    embedding_dim = reference.query_vectors.shape[1]
    chunks, queries, only_for = (
        reference.chunk_vectors,
        reference.query_vectors,
        model.info.only_for,
    )
    if only_for != "queries":
        window = model.info.long_window
        documents = model.embed_documents(
            reference.documents, dimensions=embedding_dim, window=window
        )
        chunks = np.concatenate([document.vectors for document in documents])
    if only_for != "documents":
        queries = model.embed_queries(reference.queries, dimensions=embedding_dim)
    if chunks.shape != reference.chunk_vectors.shape:
        raise LatechunkError(
            f"{reference.source} has chunk vectors of shape {reference.chunk_vectors.shape}, but "
            f"its documents give {chunks.shape}"
        )
    cosines = (
        compute_cosines(chunks, reference.chunk_vectors) if only_for != "queries" else np.empty(0),
        compute_cosines(queries, reference.query_vectors)
        if only_for != "documents"
        else np.empty(0),
    )
    is_float = model.info.precision == "float"
    statistic, threshold = ("minimum", FLOAT_MIN_COSINE) if is_float else ("mean", INT8_MEAN_COSINE)
    threshold = threshold if min_cosine is None else min_cosine
    actual_top = _find_top_chunks(queries, chunks)
    expected_top = _find_top_chunks(reference.query_vectors, reference.chunk_vectors)
    return Comparison(
        reference.source,
        *cosines,
        top1_agreement=float(np.mean(actual_top[:, 0] == expected_top[:, 0])),
        top_k_overlap=float(
            np.mean([np.isin(a, b) for a, b in zip(actual_top, expected_top, strict=True)])
        ),
        criterion=f"the {statistic} cosine of chunks, and of queries, must reach {threshold}",
        passed=all(
            (values.min() if is_float else values.mean()) >= threshold
            for values in cosines
            if len(values)
        ),
    )


def _find_top_chunks(queries: Array, chunks: Array) -> Array:
    scores = normalize_vectors(queries) @ normalize_vectors(chunks).T
    return np.argsort(-scores, axis=1, kind="stable")[:, :_TOP_K]
