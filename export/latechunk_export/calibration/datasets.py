"""Token samples for calibration, for the held-out accuracy check and for the canary."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from latechunk.core.batch import TokenSequence
from latechunk.corpus.readers.records import read_texts
from latechunk.errors import LatechunkError
from latechunk.io.files import find_text_files
from latechunk.text.chunking import split_sentences
from latechunk.text.tokenizer import Tokenizer
from latechunk.text.windows import plan_windows

CALIBRATION_DIRECTORY = Path(__file__).parent / "texts" / "calibration"
CHECK_DIRECTORY = Path(__file__).parent / "texts" / "check"

MAX_CALIBRATION_TOKENS = 16_384
_MIN_CALIBRATION_TOKENS = 256
_CALIBRATION_WINDOW = 1024
_CHECK_WINDOW = 2048
_CHECK_QUERIES = ("how often are the filters replaced", "Quali sono gli orari di apertura?")


def read_sample_texts(paths: Sequence[Path]) -> list[str]:
    """Return the documents that `latechunk embed` reads from `paths`, with their chunks joined."""
    return list(read_texts(map(str, paths)))


def create_calibration_samples(
    paths: Sequence[Path], tokenizer: Tokenizer, window: int
) -> list[TokenSequence]:
    """Sample up to `MAX_CALIBRATION_TOKENS` from `paths`, in sequences of at most `window`."""
    files = find_text_files(paths)
    rng = np.random.default_rng(0)
    samples: list[TokenSequence] = []
    token_count = 0
    max_characters = max(8 * MAX_CALIBRATION_TOKENS // len(files), 4 * _CALIBRATION_WINDOW)
    for index in rng.permutation(len(files)):
        text = files[index].read_text()[:max_characters]
        for sample in _split_into_windows(text, tokenizer, min(window, _CALIBRATION_WINDOW)):
            if token_count + len(sample.ids) > MAX_CALIBRATION_TOKENS:
                return samples
            samples.append(sample)
            token_count += len(sample.ids)
    if token_count < _MIN_CALIBRATION_TOKENS:
        raise LatechunkError(
            f"the calibration text has {token_count} tokens, below the minimum of "
            f"{_MIN_CALIBRATION_TOKENS}. A few thousand are recommended."
        )
    return samples


def create_check_samples(tokenizer: Tokenizer, window: int) -> list[TokenSequence]:
    """Return the held-out documents and queries, in sequences of at most `window` tokens."""
    max_tokens = min(window, _CHECK_WINDOW)
    documents = [
        sample
        for text in read_sample_texts([CHECK_DIRECTORY])
        for sample in _split_into_windows(text, tokenizer, max_tokens)
    ]
    queries = [
        query
        for query in map(tokenizer.encode_query, _CHECK_QUERIES)
        if len(query.ids) <= max_tokens
    ]
    return documents + queries


def create_canary_samples(check_samples: Sequence[TokenSequence]) -> list[TokenSequence]:
    """Return two sequences from `check_samples`, so that the canary covers packing too.

    The spans are long, which keeps the rounding noise low.
    """
    longest_sample = max(check_samples, key=lambda sample: len(sample.ids))
    first_ids, second_ids = longest_sample.ids[:144], check_samples[0].ids[:64]
    midpoint = len(first_ids) // 2
    return [
        TokenSequence(first_ids, np.array([[0, midpoint], [midpoint, len(first_ids)]])),
        TokenSequence(second_ids, np.array([[0, len(second_ids)]])),
    ]


def _split_into_windows(
    text: str, tokenizer: Tokenizer, max_tokens: int
) -> Sequence[TokenSequence]:
    chunks = split_sentences(text)
    return plan_windows(
        tokenizer.encode_document(chunks, from_raw_text=True), range(len(chunks)), max_tokens
    )
