"""Tokenize texts and decode token ids in the API's process, with bounded memory and CPU."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import orjson
from fastapi import HTTPException

from latechunk.core.tokens import AnnotatedTokens
from latechunk.errors import Overloaded
from latechunk.utils.array_types import IndexArray

MAX_TOKENIZE_BYTES = 2 * 2**20  # above TEI's default payload limit

_MAX_PENDING_BYTES = 4 * MAX_TOKENIZE_BYTES  # the arrays of a token take 24 bytes
_BYTES_PER_INPUT = 256  # the fixed cost of an input, as a length of text
_TOKENS_PER_FRAGMENT = 512  # serializing these blocks the event loop for under a millisecond


class TokenizerQueue:
    """Runs tokenizer calls on one thread, so that they take at most one core from the engine."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "latechunk-tokenize")
        self._pending_bytes = 0

    @contextmanager
    def reserve_capacity(self, byte_count: int, input_count: int) -> Iterator[None]:
        """Count `input_count` inputs of `byte_count` bytes as pending, on the event loop only."""
        if byte_count > MAX_TOKENIZE_BYTES:
            raise HTTPException(
                413,
                f"the request has {byte_count:,} bytes to tokenize, and the limit is "
                f"{MAX_TOKENIZE_BYTES:,}",
            )
        byte_count += _BYTES_PER_INPUT * input_count
        if self._pending_bytes + byte_count > _MAX_PENDING_BYTES:
            raise Overloaded(f"overloaded: {self._pending_bytes:,} bytes are being tokenized")
        self._pending_bytes += byte_count
        try:
            yield
        finally:
            self._pending_bytes -= byte_count

    def submit_call[T](self, function: Callable[[], T]) -> Future[T]:
        return self._executor.submit(function)


async def iter_token_json(inputs: Sequence[AnnotatedTokens]) -> AsyncIterator[bytes]:
    """Yield `inputs` as TEI's `TokenizeResponse`, which can be 70 times the size of the text."""
    for index, tokens in enumerate(inputs):
        opening = b"],[" if index else b"[["
        separator = b""
        for fragment in filter(None, _iter_token_fragments(tokens)):
            yield opening + separator + orjson.dumps(fragment)[1:-1]
            opening, separator = b"", b","
            await asyncio.sleep(0)
        yield opening
    yield b"]]"


def _iter_token_fragments(tokens: AnnotatedTokens) -> Iterator[list[dict[str, Any]]]:
    yield _describe_special_tokens(tokens.leading_tokens)
    encoded_text = tokens.text.encode()
    byte_offsets = _find_character_starts(encoded_text)
    for first in range(0, len(tokens.ids), _TOKENS_PER_FRAGMENT):
        rows = slice(first, first + _TOKENS_PER_FRAGMENT)
        offsets = byte_offsets[tokens.offsets[rows]].tolist()
        yield [
            _describe_token(token_id, encoded_text[start:stop].decode(), start, stop)
            for token_id, (start, stop) in zip(tokens.ids[rows].tolist(), offsets, strict=True)
        ]
    yield _describe_special_tokens(tokens.trailing_tokens)


def _find_character_starts(encoded_text: bytes) -> IndexArray:
    """Return the byte offset of each character of the UTF-8 `encoded_text`, and of its end."""
    return np.flatnonzero(np.frombuffer(encoded_text + b"\0", np.uint8) & 0xC0 != 0x80)


def _describe_special_tokens(tokens: Sequence[tuple[int, str]]) -> list[dict[str, Any]]:
    return [_describe_token(token_id, text, None, None) for token_id, text in tokens]


def _describe_token(
    token_id: int, text: str, start: int | None, stop: int | None
) -> dict[str, Any]:
    return {"id": token_id, "text": text, "special": start is None, "start": start, "stop": stop}
