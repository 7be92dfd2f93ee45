"""Validate documents, and split very long ones into sections that each fit one request.

The boundaries depend only on the text and the window, so `Embedder` and `Client` produce the same
sections, and a client needs no tokenizer.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set

from latechunk.core.requests import CHARACTERS_PER_TOKEN, Section
from latechunk.errors import LatechunkError
from latechunk.text.markdown import find_code_blocks

Document = str | Iterable[str]

MAX_CHUNK_CHARACTERS = 4_000_000

DOCUMENTS_RULE = "documents must be a list, of texts or of lists of chunks"
QUERIES_RULE = "queries must be a list of strings"

# Eight times the average, so that a document that fits a window is never split.
_CHARACTERS_PER_WINDOW_TOKEN = 8 * CHARACTERS_PER_TOKEN
# A section boundary in raw text also ends a chunk, so a small window must not add boundaries.
_MIN_TEXT_SECTION_CHARACTERS = 262_144


def split_document(document: Document, window: int) -> Iterator[Section]:
    """Split `document` into sections sized for `window` tokens, reading its chunks lazily.

    An empty document gives one section.
    """
    max_characters = _CHARACTERS_PER_WINDOW_TOKEN * window
    if isinstance(document, str):
        text = _validate_unicode(document, "the text")
        return _split_raw_text(
            text, max(max_characters, _MIN_TEXT_SECTION_CHARACTERS), context_characters=window
        )
    chunks = validate_iterable(document, "a document must be a string or a list of strings")
    return _split_chunks(
        _validate_chunks(chunks),
        max_characters,
        max_chunks=max(window, 1024),
        context_characters=window,
    )


def create_query_section(query: object) -> Section:
    """Validate `query`, and return it as a section."""
    return Section([_validate_text(query, "the text")])


def validate_iterable(items: object, requirement: str) -> Iterator[object]:
    """Return an iterator over `items`, or raise an error that states `requirement`.

    Rejects types that would silently yield characters, bytes, keys or an undefined order.
    """
    if isinstance(items, str | bytes | bytearray | Mapping | Set) or not isinstance(
        items, Iterable
    ):
        raise LatechunkError(f"{requirement}, not {type(items).__name__}")
    return iter(items)


def _validate_chunks(chunks: Iterable[object]) -> Iterator[str]:
    for index, chunk in enumerate(chunks):
        # `isascii` reads a flag, so the common case needs no encoded copy and no error label.
        if isinstance(chunk, str) and chunk.isascii() and len(chunk) <= MAX_CHUNK_CHARACTERS:
            yield chunk
        else:
            yield _validate_text(chunk, f"chunk {index}")


def _validate_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise LatechunkError(f"{name} must be a string, not {type(text).__name__}")
    if len(text) > MAX_CHUNK_CHARACTERS:
        raise LatechunkError(
            f"{name} has {len(text):,} characters, and the limit is {MAX_CHUNK_CHARACTERS:,}"
        )
    return _validate_unicode(text, name)


def _validate_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise LatechunkError(
            f"{name} is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}"
        ) from None
    return text


def _split_raw_text(text: str, max_characters: int, context_characters: int) -> Iterator[Section]:
    start, open_fence = 0, ""
    while True:
        context_before = [
            context
            for context in (open_fence, text[max(start - context_characters, 0) : start])
            if context
        ]
        if len(text) - start <= max_characters:
            yield Section([text[start:]], True, context_before, [])
            return
        end, open_fence = _find_section_end(text, start, max_characters, open_fence)
        yield Section(
            [text[start:end]], True, context_before, [text[end : end + context_characters]]
        )
        start = end


def _find_section_end(
    text: str, start: int, max_characters: int, open_fence: str
) -> tuple[int, str]:
    """Return the end of the section at `start`, and the fence that is still open there, if any.

    A section ends before a code block rather than inside it, unless that makes it too short.
    """
    end = _find_boundary(text, start + max_characters // 2, start + max_characters)
    for block in find_code_blocks(text[start:end], open_fence):
        if block.open_fence and block.start > max_characters // 8:
            return start + block.start, ""
        if block.open_fence:
            return text.rfind("\n", start + max_characters // 4, end) + 1 or end, block.open_fence
    return end, ""


def _find_boundary(text: str, min_end: int, max_end: int) -> int:
    """Return the last boundary in the range: of a paragraph, else a row, sentence, line or word."""
    for separator in ("\n\n", "\n\r\n", "|\n", ".\n", ". ", "。", "\n", " "):
        if (position := text.rfind(separator, min_end, max_end)) >= 0:
            return position + len(separator.rstrip(" "))
    return max_end


def _split_chunks(
    chunks: Iterator[str], max_characters: int, max_chunks: int, context_characters: int
) -> Iterator[Section]:
    lookahead: deque[str] = deque()

    def iter_remaining() -> Iterator[str]:
        while lookahead:
            yield lookahead.popleft()
        for chunk in chunks:  # noqa: UP028 - `yield from` would close `chunks` with this generator
            yield chunk

    context_before: list[str] = []
    while True:
        target_chunks = _take_chunks(iter_remaining(), max_characters, max_chunks)
        context_after = _take_chunks(iter_remaining(), context_characters, max_chunks)
        lookahead.extendleft(reversed(context_after))
        # Only the adjacent end of a very long chunk is used as context.
        yield Section(
            target_chunks,
            False,
            context_before,
            [chunk[:context_characters] for chunk in context_after],
        )
        if not context_after:
            return
        context_before = [
            chunk[-context_characters:]
            for chunk in _take_chunks(reversed(target_chunks), context_characters, max_chunks)
        ][::-1]


def _take_chunks(chunks: Iterable[str], max_characters: int, max_chunks: int) -> list[str]:
    taken = []
    for chunk in chunks:
        taken.append(chunk)
        max_characters -= len(chunk) + 1
        if max_characters <= 0 or len(taken) == max_chunks:
            break
    return taken
