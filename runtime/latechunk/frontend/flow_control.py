"""Backpressure limits for a stream: keep a full batch queued, in bounded memory.

A client has no tokenizer, so sizes are in UTF-8 bytes: about four per token, in any script.
"""

from dataclasses import dataclass

from latechunk.core.requests import CHARACTERS_PER_TOKEN, Section

REQUEST_BYTES = 32_768
"""A request is sent once it has this size: about half of a GPU's batch."""

_PREFIX_BYTES = 16  # approximates the prefix and special tokens of every sequence
_BATCHES_IN_FLIGHT = 4  # running, queued, being tokenized, and being returned
_SHORT_INPUT_TOKENS = 16
_MIN_REQUEST_SECTIONS = 128
_MAX_REQUEST_SECTIONS = 1024
# 65,536 tokens per request on average: a GPU's 8 requests stay far below a server's queue limit.
_MAX_MEAN_REQUEST_BYTES = 262_144


def count_section_bytes(section: Section) -> int:
    """Return the UTF-8 size of `section`, with separators so that empty chunks count."""
    return _PREFIX_BYTES + len(
        " ".join([*section.context_before, *section.texts, *section.context_after]).encode()
    )


@dataclass(frozen=True)
class FlowLimits:
    """The limits for one replica, whose token budgets sum to `batch_tokens`."""

    batch_tokens: int

    @property
    def max_requests(self) -> int:
        """The maximum number of in-flight requests."""
        byte_count = _BATCHES_IN_FLIGHT * CHARACTERS_PER_TOKEN * self.batch_tokens
        return max(2, byte_count // REQUEST_BYTES)

    @property
    def max_sections(self) -> int:
        """The section limit of a request. Short inputs reach it before `REQUEST_BYTES`."""
        section_count = self.batch_tokens // _SHORT_INPUT_TOKENS
        return min(max(section_count, _MIN_REQUEST_SECTIONS), _MAX_REQUEST_SECTIONS)

    @property
    def read_ahead_bytes(self) -> int:
        """A request that ends inside a document is sent at this size, so chunks are read lazily."""
        return min(CHARACTERS_PER_TOKEN * self.batch_tokens, REQUEST_BYTES)

    def compute_load(self, byte_count: int) -> float:
        """Return the number of in-flight slots that a request of `byte_count` occupies.

        At most half of `max_requests`, so that the next request is always queued while it runs.
        """
        return min(byte_count / _MAX_MEAN_REQUEST_BYTES, self.max_requests / 2)
