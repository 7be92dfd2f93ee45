"""Benchmark workloads: texts generated to a token length, or read from the user's files."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from latechunk.bundle.loader import Bundle
from latechunk.core.requests import Task
from latechunk.errors import LatechunkError
from latechunk.text.chunking import split_sentences
from latechunk_export.calibration.datasets import CHECK_DIRECTORY, read_sample_texts

QUERY_TOKENS = 16

_QUERY_COUNT = 20
_SHORT_DOCUMENT_COUNT = 256
_MIXED_DOCUMENT_COUNT = 16
_TOKENS_PER_LENGTH = 1024  # short lengths are timed on several documents


@dataclass(frozen=True)
class Workload:
    name: str
    task: Task
    requests: list[list[str]]
    """The texts of each request. Requests are sent sequentially."""
    window: int | None = None
    """Generated documents use the long window, for one pass. `None` is the bundle's default."""

    @property
    def texts(self) -> list[str]:
        return [text for request in self.requests for text in request]

    def format_description(self) -> str:
        """Return the task, and the number and lengths of the texts."""
        lengths = [len(text) for text in self.texts]
        return (
            f"{self.task}: {len(lengths):,}, requests: {len(self.requests):,}, characters per "
            f"text: {min(lengths):,} to {max(lengths):,}, median {np.median(lengths):,.0f}"
        )


def get_default_workload_names(window: int) -> list[str]:
    """Return the default workloads for a model whose long window is `window` tokens."""
    lengths = [length for length in (16, 128, 512, 2048, 8192) if length < window]
    return ["query", *map(str, [*lengths, window]), "short", "mixed"]


def read_workload(paths: Sequence[Path]) -> Workload:
    """Read the documents in `paths` as a workload of one request."""
    if not (texts := [text for text in read_sample_texts(paths) if text]):
        raise LatechunkError(f"--text has no non-empty document: {', '.join(map(str, paths))}")
    return Workload("files", "documents", [texts])


class WorkloadGenerator:
    """Generates seeded English prose from the sentences of a text that calibration does not use.

    Args:
        count_tokens: Returns the token count of a text for a task.
        window: The maximum token count of a document in the `short` and `mixed` workloads.
    """

    def __init__(self, count_tokens: Callable[[Task, str], int], window: int) -> None:
        self._count_tokens = count_tokens
        self.window = window
        [report] = read_sample_texts([CHECK_DIRECTORY / "report.txt"])
        self._sentences = [
            sentence.strip()
            for sentence in split_sentences(report)
            if sentence.rstrip().endswith(".")
        ]

    @classmethod
    def from_bundle(cls, bundle_directory: Path) -> Self:
        """Use the tokenizer, without prefixes, and the long window of `bundle_directory`."""
        bundle = Bundle(bundle_directory)
        tokenizer = bundle.load_tokenizer()
        return cls(
            lambda _, text: tokenizer.count_tokens(text),
            bundle.manifest.create_model_info("").long_window,
        )

    def create_workload(self, name: str) -> Workload:
        """Generate the workload `name`: `query`, `short`, `mixed`, `LENGTH` or `COUNTxLENGTH`."""
        rng = np.random.default_rng(list(name.encode()))

        def generate_documents(
            median_length: int, document_count: int, max_length: int
        ) -> list[str]:
            lengths = rng.lognormal(np.log(median_length), 0.7, document_count).clip(
                16, min(max_length, self.window)
            )
            return [self.generate_text("documents", int(length), rng) for length in lengths]

        if name == "query":
            requests = [
                [self.generate_text("queries", QUERY_TOKENS, rng)] for _ in range(_QUERY_COUNT)
            ]
            return Workload(name, "queries", requests)
        if name == "short":
            return Workload(
                name, "documents", [generate_documents(48, _SHORT_DOCUMENT_COUNT, 256)], self.window
            )
        if name == "mixed":
            texts = generate_documents(600, _MIXED_DOCUMENT_COUNT, self.window)
            return Workload(name, "documents", [texts], self.window)
        if (
            not (match := re.fullmatch(r"(?:([1-9]\d*)x)?(\d+)", name))
            or int(match[2]) < QUERY_TOKENS
        ):
            raise LatechunkError(
                f"the workload {name!r} is not query, short, mixed or a length from {QUERY_TOKENS}"
            )
        length = int(match[2])
        document_count = int(match[1] or min(max(_TOKENS_PER_LENGTH // length, 1), _QUERY_COUNT))
        texts = [self.generate_text("documents", length, rng) for _ in range(document_count)]
        requests = [texts] if match[1] else [[text] for text in texts]
        return Workload(name, "documents", requests, self.window)

    def generate_prose(self, characters: int, rng: np.random.Generator) -> str:
        """Return random sentences that total at least `characters` characters."""
        segments: list[str] = []
        while characters > 0:
            segments.append(self._sentences[rng.integers(len(self._sentences))])
            segments.append("\n\n" if rng.random() < 0.2 else " ")
            characters -= len(segments[-2]) + 1
        return "".join(segments)

    def generate_text(self, task: Task, max_tokens: int, rng: np.random.Generator) -> str:
        """Return the longest prefix of new prose with at most `max_tokens` tokens for `task`."""
        prose = self.generate_prose(8 * max_tokens, rng)
        ends = range(1, 8 * max_tokens)
        return prose[
            : max(
                bisect_right(
                    ends, max_tokens, key=lambda end: self._count_tokens(task, prose[:end])
                ),
                1,
            )
        ]
