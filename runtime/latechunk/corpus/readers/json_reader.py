"""Read JSON Lines, a JSON array of objects, or concatenated multi-line objects."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from latechunk.corpus.readers.table_rows import (
    MAX_RECORD_VALUES,
    BlankInputError,
    ReaderConfig,
    TableRow,
    TextInput,
    format_value,
)
from latechunk.io.files import InputFile

_BLOCK_CHARACTERS = 65_536
_STRING = r'"(?:[^"\\]++|\\.)*+(?P<closed>")?'
_STRING_OR_VALUE = re.compile(rf"{_STRING}|(?P<value>[\[{{,])", re.DOTALL)
_STRING_OR_BRACKET = re.compile(rf"{_STRING}|(?P<bracket>[\[\]{{}}])", re.DOTALL)
_VALUE_START = re.compile(r"[^\s,\ufeff]")
_SCALAR = re.compile(r'[^\s,"\[\]{}]*')


def read_json_rows(file: InputFile, config: ReaderConfig) -> Iterator[TableRow]:
    """Yield the objects in `file`. An invalid row has its error message as its `fields`."""
    with file.open(allow_markup=bool(config.format)) as streams:
        text_input = TextInput(file, config.encoding, *streams)
        line_number = 1
        while (head := text_input.decoder.read_line(_BLOCK_CHARACTERS)).isspace():
            line_number += head.endswith("\n")
        if not head:
            raise BlankInputError(file)
        if head.lstrip().startswith("[") or head.strip() == "{":
            values, format_name = (
                _ValueSplitter(text_input, head, line_number).iter_values(),
                "JSON",
            )
        else:
            lines = text_input.iter_lines(line_number, head)
            values = ((number, number, line) for number, line in lines if not line.isspace())
            format_name = "JSON Lines"
        for first_line, last_line, text in values:
            encoding_error = text_input.decoder.find_encoding_error(text)
            fields = encoding_error[1] if encoding_error else _parse_object(text, format_name)
            if isinstance(fields, str) and fields.startswith("is not JSON") and not file.filesystem:
                fields += ". For another kind of input, give --format."
            yield text_input.create_row(first_line, last_line, fields)


def _parse_object(text: str, format_name: str) -> dict[str, Any] | str:
    """Return the object in `text`, or the reason why there is none."""
    if _has_too_many_values(text):
        return f"has more than {MAX_RECORD_VALUES:,} JSON values"
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        return f"is not {format_name} ({getattr(error, 'msg', error)})"
    return value if isinstance(value, dict) else f"is not a JSON object, but {format_value(value)}"


def _has_too_many_values(text: str) -> bool:
    if len(text) <= MAX_RECORD_VALUES or sum(map(text.count, "[{,")) <= MAX_RECORD_VALUES:
        return False
    values = (token for token in _STRING_OR_VALUE.finditer(text) if token["value"])
    return any(islice(values, MAX_RECORD_VALUES, None))


class _ValueSplitter:
    """Finds where each top-level object or array element ends, so that one is parsed at a time."""

    def __init__(self, text_input: TextInput, head: str, line_number: int) -> None:
        self._input, self._buffer, self._line_number = text_input, head, line_number
        self._start = 0

    def iter_values(self) -> Iterator[tuple[int, int, str]]:
        """Yield each value's first line, last line and text."""
        is_in_array = False
        while character := self._skip_separators():
            if character == ("]" if is_in_array else "["):
                is_in_array = not is_in_array
                self._consume(1)
            else:
                first_line, text = self._line_number, self._consume(self._measure_value())
                yield first_line, self._line_number, text
        if is_in_array:
            raise self._input.create_error(self._line_number, "ends inside a JSON array")

    def _skip_separators(self) -> str:
        while not (match := _VALUE_START.search(self._buffer, self._start)):
            self._consume(len(self._buffer) - self._start)
            if not self._read_block():
                return ""
        self._consume(match.start() - self._start)
        return match[0]

    def _measure_value(self) -> int:
        """Return the length of the value at the start of the buffer, reading more as needed."""
        while (end := self._find_value_end()) is None:
            if not self._read_block():
                return len(self._buffer) - self._start
        return end - self._start

    def _find_value_end(self) -> int | None:
        if self._buffer[self._start] not in '"[{':
            scalar = _SCALAR.match(self._buffer, self._start + 1)
            return scalar.end() if scalar and scalar.end() < len(self._buffer) else None
        depth = bracket_count = 0
        for token in _STRING_OR_BRACKET.finditer(self._buffer, self._start):
            if bracket_count > 2 * MAX_RECORD_VALUES:
                raise self._input.create_error(
                    self._line_number,
                    f"has more than {MAX_RECORD_VALUES:,} JSON values. The rest of the file was "
                    "not read.",
                )
            if bracket := token["bracket"]:
                depth += 1 if bracket in "[{" else -1
                bracket_count += 1
            elif not token["closed"]:
                return None
            if not depth:
                return token.end()
        return None

    def _read_block(self) -> bool:
        """Double the buffer, so that rescanning a long value takes linear time in total."""
        pending = self._buffer[self._start :]
        self._input.validate_length(len(pending), self._line_number)
        block = self._input.decoder.read_block(max(len(pending), _BLOCK_CHARACTERS))
        self._buffer, self._start = pending + block, 0
        return bool(block)

    def _consume(self, length: int) -> str:
        self._input.validate_length(length, self._line_number)
        text = self._buffer[self._start : self._start + length]
        self._start += length
        self._line_number += text.count("\n")
        return text
