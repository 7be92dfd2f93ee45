"""Convert a section into windows: split it into chunks, tokenize it, and plan the windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from latechunk.core.requests import CHARACTERS_PER_TOKEN, EmbeddingParams, Section
from latechunk.errors import LatechunkError
from latechunk.text.chunking import split_by_token_count, split_paragraphs, split_sentences
from latechunk.text.tokenizer import Tokenizer
from latechunk.text.windows import Window, plan_windows
from latechunk.utils.array_types import IndexArray

MAX_QUERY_CHARACTERS_PER_TOKEN = 8 * CHARACTERS_PER_TOKEN


@dataclass(frozen=True)
class TokenizedSection:
    windows: list[Window]
    chunk_lengths: IndexArray
    """The length in characters of each chunk, excluding the context."""
    first_chunk: int
    """The number of context chunks before the first of them."""
    token_range: range
    """The section's tokens, excluding the context."""


def tokenize_sections(
    sections: Sequence[Section], params: EmbeddingParams, tokenizer: Tokenizer, long_window: int
) -> list[TokenizedSection | LatechunkError]:
    """Apply `tokenize_section` to each of `sections`. An invalid section yields its error."""
    results: list[TokenizedSection | LatechunkError] = []
    chunk_count = 0
    for section in sections:
        try:
            tokenized = tokenize_section(section, params, tokenizer, chunk_count, long_window)
        except LatechunkError as error:
            results.append(error)
        else:
            results.append(tokenized)
            chunk_count += len(tokenized.chunk_lengths)
    return results


def tokenize_section(
    section: Section,
    params: EmbeddingParams,
    tokenizer: Tokenizer,
    previous_chunk_count: int = 0,
    long_window: int = 0,
) -> TokenizedSection:
    """Tokenize `section` with `tokenizer`, and plan windows of `params.window` tokens.

    `previous_chunk_count` chunks of the same request count toward `params.max_chunks`. A document
    that is pooled as a whole gets a window of at least `long_window` tokens.
    """
    tokenizer = tokenizer.override_prefix(params.prefix)
    if params.task == "queries":
        return _tokenize_query(section, params.window, tokenizer)

    def split_texts(texts: Sequence[str], open_fence: str = "") -> Sequence[str]:
        if not section.is_raw_text or not texts:
            return texts
        if params.chunk_size == "paragraph":
            return split_paragraphs("".join(texts), open_fence)
        if params.chunk_size:
            return split_by_token_count(
                "".join(texts), params.chunk_size, tokenizer.count_tokens, open_fence
            )
        return split_sentences("".join(texts), open_fence)

    context_before, context_after = (
        split_texts(section.context_before),
        split_texts(section.context_after),
    )
    target_texts = split_texts(
        section.texts, section.context_before[0] if len(section.context_before) == 2 else ""
    )
    params.validate_chunk_count(previous_chunk_count + len(target_texts))
    chunks = [*context_before, *target_texts, *context_after]
    target_chunks = range(len(context_before), len(context_before) + len(target_texts))
    document = tokenizer.encode_document(
        chunks, from_raw_text=section.is_raw_text, target_chunks=target_chunks
    )
    window = params.window
    if tokenizer.pools_whole_sequence(chunks):  # it has no context for `window` to limit
        window = max(window, long_window)
    return TokenizedSection(
        plan_windows(document, target_chunks, window),
        np.fromiter(map(len, target_texts), np.int64, len(target_texts)),
        first_chunk=target_chunks.start,
        token_range=range(
            document.boundaries[target_chunks.start] if context_before else 0,
            document.boundaries[target_chunks.stop] if context_after else len(document.ids),
        ),
    )


def find_query_length_error(section: Section, window: int) -> LatechunkError | None:
    """Return an error if the query `section` has too many characters to fit `window` tokens."""
    limit = MAX_QUERY_CHARACTERS_PER_TOKEN * window
    if (length := sum(map(len, section.texts))) <= limit:
        return None
    return LatechunkError(
        f"query length {length:,} exceeds the limit of {limit:,} characters: a query must fit the "
        f"window of {window:,} tokens"
    )


def _tokenize_query(section: Section, window: int, tokenizer: Tokenizer) -> TokenizedSection:
    if error := find_query_length_error(section, window):
        raise error
    text = "".join(section.texts)
    query = tokenizer.encode_query(text)
    token_count = len(query.ids)
    if token_count > window:
        raise LatechunkError(
            f"it has {token_count:,} tokens, and a query must fit the window of {window:,}"
        )
    windows = (
        [Window(query.ids, query.spans, np.zeros(1, np.int64), token_count)] if token_count else []
    )
    return TokenizedSection(windows, np.array([len(text)], np.int64), 0, range(token_count))
