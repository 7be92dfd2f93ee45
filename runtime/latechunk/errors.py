"""The public exception types, and helpers that build their messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class LatechunkError(Exception):
    """An error that the caller can correct. The message names the cause."""

    input_index: int | None = None
    """The index of the document or query that caused the error, if a single one did."""
    reason: str | None = None
    """With `input_index`, the message without that index."""
    request_id: str | None = None
    """The id in the server's access log, if its engine rejected the request."""


class Unauthenticated(LatechunkError):
    """The server requires an API key, and the request's is missing or wrong."""


class Unavailable(LatechunkError):
    """The server is overloaded, unreachable or unhealthy. A retry may succeed."""


class Overloaded(Unavailable):
    """The server's queue is full, so it rejected the request."""


class RateLimited(Unavailable):
    """The API key has used its tokens per minute. It has more after `retry_after_seconds`."""

    def __init__(self, message: str, retry_after_seconds: float = 1) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class EngineRestarting(Unavailable):
    """The server is restarting its engine process."""


class ChunkLimitExceeded(LatechunkError):
    """The request has more chunks than `max_chunks`."""


class DeadlineExceeded(Unavailable):
    """The timeout expired before the response arrived."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert `ModuleNotFoundError` to an error with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise LatechunkError(
            f"{error.name} is not installed. In latechunk's source directory, run: "
            f"pip install '.[{extra}]'"
        ) from error


_SECTION_CHUNK_PATTERN = re.compile(r"chunk (\d+) of the section")


def format_chunk_index(index: int) -> str:
    """Format the section-relative `index` of a chunk, as `offset_chunk_index` parses.

    A server does not know the position of a section in its document, and its errors cross gRPC as
    text.
    """
    return f"chunk {index} of the section"


def offset_chunk_index(error: LatechunkError, offset: int) -> LatechunkError:
    """Return `error` with its chunk index made document-relative by adding `offset`."""
    message = _SECTION_CHUNK_PATTERN.sub(
        lambda match: f"chunk {int(match[1]) + offset}", str(error)
    )
    return LatechunkError(message)
