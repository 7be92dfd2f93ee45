"""Read CSV and TSV files as spreadsheets, databases and people write them.

Python's `csv` module parses each record. One that it rejects is read as a single line whose stray
quote marks are text. A record that is valid both ways is reported, because a guess could lose rows.
"""

import re
from collections.abc import Iterator
from itertools import islice

from latechunk.corpus.readers.csv_ambiguity import AMBIGUOUS_QUOTING_ERROR, is_sequence_of_rows
from latechunk.corpus.readers.csv_header import Header, find_header
from latechunk.corpus.readers.csv_lines import (
    Line,
    LineBuffer,
    parse_quoted,
    split_leniently,
    split_literally,
)
from latechunk.corpus.readers.table_rows import (
    MAX_RECORD_VALUES,
    BlankInputError,
    ReaderConfig,
    TableRow,
    TextInput,
    resolve_columns,
)
from latechunk.io.files import InputFile

_SAMPLE_LINES = 1000
_SAMPLE_CHARACTERS = 2**22
_NO_DELIMITER = "\0"  # a line that contains it is rejected as binary


def read_csv_rows(file: InputFile, config: ReaderConfig) -> Iterator[TableRow]:
    """Yield the data rows of `file`. An invalid row has its error message as its `fields`."""
    with file.open(allow_markup=bool(config.format)) as streams:
        text_input = TextInput(file, config.encoding, *streams)
        lines = LineBuffer(text_input.iter_lines())
        if not (header := find_header(file, text_input, lines, config)):
            raise BlankInputError(file)
        parser = _RecordParser(header, config)
        if parser.is_tsv and not parser.quoting and file.filesystem:
            parser.infer_quoting(_peek_sample(lines))
        for first_line, last_line, fields in parser.iter_records(lines):
            if isinstance(fields, str):
                yield text_input.create_row(first_line, last_line, fields)
            elif encoding_error := text_input.decoder.find_encoding_error(
                parser.delimiter.join(fields)
            ):
                yield text_input.create_row(first_line, last_line, encoding_error[1])
            elif not any(map(str.strip, fields)) or (len(fields) > 1 and fields == header.columns):
                continue  # a blank row, or the header again in concatenated files
            elif parser.has_valid_length(fields):
                fields_by_name = dict(zip(header.columns, fields, strict=False))
                yield text_input.create_row(first_line, last_line, fields_by_name)
            else:
                cause = f"has {len(fields)} fields, but the header has {parser.field_count}"
                yield text_input.create_row(first_line, last_line, cause)


def _peek_sample(lines: LineBuffer) -> list[Line]:
    sample, size = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line[1])) > _SAMPLE_CHARACTERS:
            break
    lines.push_back(sample)
    return [line for line in sample if len(line[1]) <= MAX_RECORD_VALUES]


class _RecordParser:
    def __init__(self, header: Header, config: ReaderConfig) -> None:
        columns = self._columns = header.columns
        self.is_tsv = header.delimiter == "\t"
        self.delimiter = header.delimiter if len(columns) > 1 else _NO_DELIMITER
        self.quoting = config.quoting
        self._is_quoting_inferred = False
        self.field_count = 1 + max((i for i, name in enumerate(columns) if name.strip()), default=0)
        id_column, _ = resolve_columns(columns, config)
        self._id_index = None if id_column is None else columns.index(id_column)

    def has_valid_length(self, fields: list[str]) -> bool:
        """Return whether `fields` fits the header, ignoring trailing delimiters in both."""
        surplus = fields[len(self._columns) :]
        return len(fields) >= self.field_count and not any(map(str.strip, surplus))

    def infer_quoting(self, sample: list[Line]) -> None:
        """Set `quoting` if the `sample` lines show only one convention.

        TSV is written with and without quoting, so `"Yes"` is read like the file's other rows.
        """
        evidence = set()
        texts = dict(sample)
        for first_line, last_line, fields in self.iter_records(LineBuffer(sample)):
            if isinstance(fields, str) or not self.has_valid_length(fields):
                continue
            literal = split_literally(texts[first_line], self.delimiter)
            if first_line < last_line or len(literal) != len(fields):
                evidence.add("standard")
                continue
            for raw, parsed in zip(literal, fields, strict=True):
                if '"' in parsed and not (first_line == sample[-1][0] >= _SAMPLE_LINES):
                    evidence.add("none" if raw == parsed else "standard")
        if len(evidence) == 1:
            self.quoting = "none" if "none" in evidence else "standard"
            self._is_quoting_inferred = True

    def iter_records(self, lines: LineBuffer) -> Iterator[tuple[int, int, list[str] | str]]:
        """Yield each record's first and last line number, and its fields or its error."""
        scanned_until = 0
        for line_number, line in lines:
            if line.count(self.delimiter) > MAX_RECORD_VALUES:
                yield line_number, line_number, f"has more than {MAX_RECORD_VALUES:,} delimiters"
                continue
            if '"' not in line or self.quoting == "none":
                fields = split_literally(line, self.delimiter)
                if (
                    '"' not in line
                    or not self._is_quoting_inferred
                    or self.has_valid_length(fields)
                ):
                    yield line_number, line_number, fields
                    continue
            # Lines that a failed record has scanned start no further scan, which keeps time linear.
            following = lines if line_number >= scanned_until else ()
            quoted, continuation = parse_quoted(line, following, self.delimiter)
            last_line = line_number + len(continuation)
            if quoted is not None and self.has_valid_length(quoted):
                is_ambiguous = self._is_ambiguous(line, continuation)
                yield line_number, last_line, AMBIGUOUS_QUOTING_ERROR if is_ambiguous else quoted
                continue
            fields = self._split_malformed(line)
            if quoted is not None and not self.has_valid_length(fields):
                yield line_number, last_line, quoted
                continue
            lines.push_back(continuation)
            scanned_until = max(scanned_until, last_line)
            yield line_number, line_number, fields

    def _split_malformed(self, line: str) -> list[str]:
        if self.is_tsv and self.quoting != "standard":
            return split_literally(line, self.delimiter)
        return split_leniently(line, self.delimiter)

    def _is_ambiguous(self, first_line: str, continuation: list[Line]) -> bool:
        """Return whether a multi-line record is also valid as a row on each of its lines."""
        if not continuation or (self.quoting == "standard" and not self._is_quoting_inferred):
            return False
        texts = [first_line, *(text for _, text in continuation)]
        if is_sequence_of_rows(texts, self.delimiter, self.has_valid_length):
            return True
        first_row = self._split_malformed(first_line)
        if not self.has_valid_length(first_row):
            return False
        rows = (self._split_malformed(text) for text in texts[1:] if not text.isspace())
        if self.is_tsv and self.quoting != "standard":
            return any(map(self.has_valid_length, rows))
        # Lines that are punctuated like prose are still rows if each has an id like the first's.
        if (index := self._id_index) is None:
            return False
        id_pattern = _mask_digits(first_row[index])
        return all(
            self.has_valid_length(row) and _mask_digits(row[index]) == id_pattern for row in rows
        )


def _mask_digits(text: str) -> str:
    return re.sub(r"\d+", "0", text)
