"""Split CSV lines into fields, with and without RFC 4180 quoting."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Self

from latechunk.corpus.readers.table_rows import MAX_RECORD_VALUES
from latechunk.io.decoding import MAX_CHARACTERS

Line = tuple[int, str]
"""The one-based line number and the text."""


class LineBuffer:
    """A line iterator with pushback, so that the parser can backtrack."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._lines, self._pushed_back = iter(lines), deque[Line]()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Line:
        return self._pushed_back.popleft() if self._pushed_back else next(self._lines)

    def push_back(self, lines: list[Line]) -> None:
        self._pushed_back.extendleft(reversed(lines))


def parse_quoted(
    first_line: str, lines: Iterable[Line], delimiter: str, max_characters: int = MAX_CHARACTERS
) -> tuple[list[str] | None, list[Line]]:
    """Parse one RFC 4180 record. Return its fields, None if malformed, and the `lines` consumed."""
    consumed: list[Line] = []

    def iter_texts() -> Iterator[str]:
        yield first_line
        size, delimiter_count = len(first_line), 0
        for line in lines:
            consumed.append(line)
            size += len(line[1])
            delimiter_count += line[1].count(delimiter)
            if size > max_characters or max(delimiter_count, len(consumed)) > MAX_RECORD_VALUES:
                return
            yield line[1]

    csv.field_size_limit(MAX_CHARACTERS)
    reader = csv.reader(iter_texts(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader), consumed
    except csv.Error:
        return None, consumed


def split_literally(line: str, delimiter: str) -> list[str]:
    """Split `line` at every `delimiter`. Quote marks are text."""
    return [field.lstrip(" ") for field in line.rstrip("\n").split(delimiter)]


def split_leniently(line: str, delimiter: str) -> list[str]:
    """Split `line`, and unquote each field that is enclosed in quote marks. Others are text."""
    escaped = re.escape(delimiter)
    pattern = rf' *+(?:"(?P<quoted>(?:[^"]++|"")*+)" *+|(?P<plain>[^{escaped}]*+)){escaped}'
    return [
        field["plain"] if field["quoted"] is None else field["quoted"].replace('""', '"')
        for field in re.finditer(pattern, line.rstrip("\n") + delimiter)
    ]
