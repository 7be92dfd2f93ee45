"""Request and response types, shared by the in-process and gRPC paths."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Literal, get_args

from latechunk.core.literals import ChunkSize
from latechunk.core.vectors import Head
from latechunk.errors import ChunkLimitExceeded, LatechunkError
from latechunk.utils.array_types import Array, IndexArray
from latechunk.utils.serialization import Key

POOLING_VERSION = 2
"""Increment when the same chunks get different vectors, so that `embed` detects stale rows."""
CHUNKING_VERSION = 2
"""Increment when the same raw text gets different chunk boundaries."""

MAX_REQUEST_CHUNKS = 262_144  # keeps any response well below gRPC's 2 GiB
CHUNK_LIMIT_ADVICE = "use larger chunks, or fewer documents in one request"

CHARACTERS_PER_TOKEN = 4
"""The average for English, in characters or bytes. It estimates sizes before tokenization."""

MIN_WINDOW = 16
_MIN_LONG_WINDOW = 8192

Task = Literal["documents", "queries"]
TASKS: tuple[Task, ...] = get_args(Task)

PrefixOverride = Literal["none", "query"]
"""Replaces the prefix of a request's task: with no prefix, or with the model's query prefix."""


@dataclass(frozen=True)
class Section:
    """A document, or a contiguous range of a very long one with context on each side.

    With `is_raw_text`, `texts` and each context hold one text that is not yet chunked. If such a
    section starts inside a code block, `context_before` holds the opening fence, then the context.
    """

    texts: Sequence[str]
    is_raw_text: bool = False
    context_before: Sequence[str] = ()
    context_after: Sequence[str] = ()

    @property
    def character_count(self) -> int:
        """The character count including context, plus one per text so that empty texts count."""
        return sum(
            len(group) + sum(map(len, group))
            for group in (self.context_before, self.texts, self.context_after)
        )


@dataclass(frozen=True)
class EmbeddingParams:
    """The resolved parameters of a request."""

    task: Annotated[Task, Key("task")]
    dimensions: Annotated[int, Key("dimensions")]
    window: Annotated[int, Key("window")]
    chunk_size: Annotated[int | Literal["paragraph"], Key("chunk_size")]
    """For raw text: the maximum tokens per chunk, `paragraph`, or 0 for sentences."""
    max_chunks: Annotated[int, Key("max_chunks")] = MAX_REQUEST_CHUNKS
    """The maximum chunk count of one response."""
    prefix: Annotated[PrefixOverride | None, Key("prefix")] = None
    """None selects the prefix of `task`."""

    def validate_chunk_count(self, chunk_count: int) -> None:
        """Raise `LatechunkError` if `chunk_count` exceeds `max_chunks`."""
        if chunk_count > self.max_chunks:
            raise ChunkLimitExceeded(
                f"the request has at least {chunk_count:,} chunks, and the limit is "
                f"{self.max_chunks:,}: {CHUNK_LIMIT_ADVICE}"
            )


@dataclass(frozen=True)
class SectionResult:
    """The vectors of one section."""

    vectors: Array
    """In the model's native dtype: int8 after a `tanh` head, otherwise float32."""
    chunk_lengths: IndexArray
    """The character count of each chunk."""
    window_stats: IndexArray
    """Rows of (chunk count, token count, window count).

    A row covers one window, or all windows of a chunk that is longer than the window.
    """


EmbedResponse = list[SectionResult | LatechunkError]
"""One entry per section of a request, so that an invalid document does not fail the others."""


@dataclass(frozen=True)
class ModelInfo:
    """The metadata of a loaded model."""

    name: Annotated[str, Key("name")]
    fingerprint: Annotated[str, Key("fingerprint")]
    head: Annotated[Head, Key("head")]
    dimensions: Annotated[Sequence[int], Key("dimensions")]
    """The trained Matryoshka dimensions. The last is the full embedding dimension."""
    window: Annotated[int, Key("window")]
    """The default window for documents, in tokens."""
    max_window: Annotated[int, Key("max_window")]
    precision: Annotated[str, Key("precision")]
    device: Annotated[str, Key("device")]
    only_for: Annotated[Task | None, Key("only_for")] = None
    """The only supported task, if queries and documents use different bundles."""
    pooling_version: Annotated[int, Key("pooling_version")] = 1
    chunking_version: Annotated[int, Key("chunking_version")] = 1
    """Both versions are those of the embedding process. They are 1 if a server omits them."""

    @property
    def long_window(self) -> int:
        """The token limit for inputs that take one pass regardless of `window`, such as queries."""
        return min(max(self.window, _MIN_LONG_WINDOW), self.max_window)

    def resolve_params(
        self,
        task: Task,
        dimensions: int | None = None,
        window: int | None = None,
        chunk_size: ChunkSize | None = None,
    ) -> EmbeddingParams:
        """Validate `dimensions`, `window` and `chunk_size` for `task`, and apply defaults."""
        if self.only_for not in (None, task):
            raise LatechunkError(
                f"this bundle of {self.name} embeds only {self.only_for}: {task} require the other "
                "retrieval adapter"
            )
        dimensions = self.dimensions[-1] if dimensions is None else dimensions
        if not isinstance(dimensions, Integral) or dimensions not in self.dimensions:
            raise LatechunkError(
                f"dimensions={dimensions!r} is not supported: {self.name} was trained for "
                + " or ".join(map(str, self.dimensions))
            )
        window = self.window if window is None else window
        window = validate_range("window", window, MIN_WINDOW, self.max_window)
        if task == "queries":
            window = max(window, self.long_window)
        return EmbeddingParams(task, int(dimensions), window, self._resolve_chunk_size(chunk_size))

    def _resolve_chunk_size(self, chunk_size: ChunkSize | None) -> int | Literal["paragraph"]:
        if chunk_size is None or chunk_size == "sentence":
            return 0
        if chunk_size == "paragraph":
            return "paragraph"
        if isinstance(chunk_size, str):
            raise LatechunkError(
                f"chunk_size={chunk_size!r} must be sentence, paragraph or an integer"
            )
        return validate_range("chunk_size", chunk_size, 1, self.max_window)


def validate_range(name: str, value: int, min_value: int, max_value: int) -> int:
    """Return the parameter `name` as an int, if `min_value <= value <= max_value`."""
    if not isinstance(value, Integral) or not min_value <= value <= max_value:
        raise LatechunkError(
            f"{name}={value!r} must be an integer from {min_value} to {max_value:,}"
        )
    return int(value)
