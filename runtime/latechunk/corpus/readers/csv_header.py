"""Find a CSV file's header line and delimiter by the column names that it must hold."""

import re
from dataclasses import dataclass
from itertools import islice

from latechunk.corpus.readers.csv_ambiguity import AMBIGUOUS_QUOTING_ERROR, is_sequence_of_rows
from latechunk.corpus.readers.csv_lines import Line, LineBuffer, parse_quoted, split_literally
from latechunk.corpus.readers.table_rows import (
    ReaderConfig,
    TextInput,
    match_columns,
    resolve_columns,
    resolve_metadata_columns,
)
from latechunk.errors import LatechunkError
from latechunk.io.files import InputFile

_DELIMITERS = ",;\t|"
_DELIMITER_HINT = re.compile(r'(?i)"?sep=([^"\w \n])"?[,;\t|\s]*')
_MAX_PREAMBLE_LINES = 50
_MAX_HEADER_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Header:
    first_line: int
    last_line: int
    delimiter: str
    columns: list[str]
    has_text: bool
    has_id: bool
    is_ambiguous: bool
    """Whether it spans lines that could be a header and rows, with stray quote marks."""

    def count_names(self) -> int:
        return sum(bool(column.strip()) for column in self.columns)


def find_header(
    file: InputFile, text_input: TextInput, lines: LineBuffer, config: ReaderConfig
) -> Header | None:
    """Find the header, and consume `lines` up to its end. Return None if `file` is empty."""
    delimiters = "\t" + _DELIMITERS if file.suffix == ".tsv" else _DELIMITERS
    candidates: list[Header] = []
    consumed: list[Line] = []
    for line_number, line in islice(lines, config.skip_lines, None):
        if candidates:
            consumed.append((line_number, line))
            if len(consumed) > _MAX_PREAMBLE_LINES or len(line) > _MAX_HEADER_CHARACTERS:
                break
            if line_number <= candidates[-1].last_line:
                continue
        elif len(line) > _MAX_HEADER_CHARACTERS:
            cause = f"is a header of more than {_MAX_HEADER_CHARACTERS:,} characters"
            raise text_input.create_error(line_number, cause)
        elif hint := _DELIMITER_HINT.fullmatch(line):
            delimiters = hint[1]
            continue
        if not line.strip(f"{_DELIMITERS} \n"):
            continue
        parsed = [_parse_header((line_number, line), lines, d, config) for d in delimiters]
        header = max(
            parsed,
            key=lambda candidate: (candidate.has_text, candidate.has_id, len(candidate.columns)),
        )
        candidates.append(header)
        # A pipe is not read ahead, because its next line may not have been written yet.
        is_final = header.has_text and (header.has_id or not file.filesystem)
        if is_final or config.skip_lines is not None:
            break
    if not candidates:
        return None
    header = _select_header(candidates, text_input, config)
    consumed += islice(lines, max(header.last_line - line_number, 0))
    lines.push_back([line for line in consumed if line[0] > header.last_line])
    return header


def _parse_header(line: Line, lines: LineBuffer, delimiter: str, config: ReaderConfig) -> Header:
    """Parse `line` as a header. It continues into `lines` if a quoted name has a line break."""
    line_number, text = line
    columns, continuation = None, list[Line]()
    if config.quoting != "none":
        columns, continuation = parse_quoted(text, lines, delimiter, _MAX_HEADER_CHARACTERS)
        lines.push_back(continuation)
    last_line = line_number + len(continuation) * (columns is not None)
    columns = columns or split_literally(text, delimiter)
    has_text = bool(match_columns(columns, config.text_column))
    has_id = bool(match_columns(columns, config.id_column or "id"))
    texts = [text, *(text for number, text in continuation if number <= last_line)]
    is_ambiguous = not config.quoting and is_sequence_of_rows(
        texts, delimiter, lambda fields: len(fields) == len(columns)
    )
    return Header(line_number, last_line, delimiter, columns, has_text, has_id, is_ambiguous)


def _select_header(candidates: list[Header], text_input: TextInput, config: ReaderConfig) -> Header:
    """Select the header. Lines are skipped only above one that cannot be a data row."""
    matches = [candidate for candidate in candidates if candidate.has_text]
    if not matches:  # the error lists the columns of the likeliest header
        header = max(
            candidates, key=lambda candidate: (candidate.has_id, candidate.count_names() > 1)
        )
    else:
        header = matches[-1] if matches[-1].has_id else matches[0]
        preamble = candidates[: candidates.index(header)]
        if header.has_id:
            alternatives = [line for line in preamble if line.has_text and line.count_names() > 1]
        else:
            alternatives = [line for line in preamble if line.count_names() >= header.count_names()]
        if alternatives:
            first = alternatives[0]
            advice = f"--skip-lines {first.first_line - 1}" if first.has_text else "--text-column"
            raise text_input.create_error(
                first.first_line,
                f"may be the header, and so may line {header.first_line}: give {advice} for the "
                f"first, or --skip-lines {header.first_line - 1} for the second",
            )
    if header.is_ambiguous:
        cause = f"up to line {header.last_line}, {AMBIGUOUS_QUOTING_ERROR}"
        raise text_input.create_error(header.first_line, cause)
    try:
        if encoding_error := text_input.decoder.find_encoding_error("".join(header.columns)):
            raise LatechunkError(encoding_error[1])
        resolve_columns(header.columns, config)
        resolve_metadata_columns(header.columns, config, is_header=True)
    except LatechunkError as error:
        raise text_input.create_error(header.first_line, str(error)) from None
    return header
