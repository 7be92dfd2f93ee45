"""The configuration, limits, row type and column lookup that the table readers share."""

import reprlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from latechunk.corpus.storage.metadata import ColumnTypes, find_column, validate_column_names
from latechunk.errors import LatechunkError
from latechunk.io.decoding import MAX_CHARACTERS, Decoder, validate_encoding
from latechunk.io.files import InputFile

MAX_RECORD_VALUES = 2_000_000
"""The maximum JSON values or CSV delimiters per record. Each takes tens of bytes once parsed."""


class BlankInputError(LatechunkError):
    """A table or pipe has neither a header nor a record, as after a failed download."""

    def __init__(self, file: InputFile) -> None:
        super().__init__(
            f"{file.name} has no header and no record, so its stored documents are kept. "
            "`latechunk delete` removes them."
        )


@dataclass(frozen=True)
class ReaderConfig:
    format: str | None = None
    """The default follows from each file's suffix."""
    encoding: str = "utf-8"
    id_column: str | None = None
    text_column: str = "text"
    quoting: Literal["standard", "none"] | None = None
    """For CSV and TSV. By default, a row that depends on it is reported as ambiguous."""
    skip_lines: int | None = None
    """The number of lines above a CSV header. By default, its column names locate it."""
    metadata_columns: tuple[str, ...] = ()
    """The columns to keep. A JSON record that lacks one has null in it."""
    stored_columns: ColumnTypes = field(default_factory=dict)
    """The index's metadata columns, which are also read where a record has them."""

    def __post_init__(self) -> None:
        validate_column_names(self.metadata_columns)
        validate_encoding(self.encoding)
        if (self.skip_lines or 0) < 0:
            raise LatechunkError(f"--skip-lines {self.skip_lines} must be at least 0")


@dataclass(frozen=True)
class TableRow:
    source_location: str
    fields: dict[str, Any] | str
    """The values by column name, or an error message if the row is invalid."""
    position: int
    """The approximate byte offset of the end of the row."""
    types: ColumnTypes = field(default_factory=dict)
    """The column types, if the file declares them."""


class TextInput:
    """An open text file that creates `TableRow`s with their line numbers."""

    def __init__(self, file: InputFile, encoding: str, content: Any, raw_stream: Any) -> None:
        self.decoder = Decoder(content, encoding)
        self._file, self._raw_stream = file, raw_stream

    def iter_lines(self, line_number: int = 1, prefix: str = "") -> Iterator[tuple[int, str]]:
        """Yield numbered lines. `prefix` is the start of the first line, if already read."""
        line = prefix if prefix.endswith("\n") else prefix + self.decoder.read_line()
        while line:
            self.validate_length(len(line), line_number)
            yield line_number, line
            line_number, line = line_number + 1, self.decoder.read_line()

    def validate_length(self, character_count: int, line_number: int) -> None:
        """Raise if the record at `line_number` has a `character_count` above the limit."""
        if character_count > MAX_CHARACTERS:
            raise self.create_error(
                line_number,
                f"has more than {MAX_CHARACTERS:,} characters. The rest of the file was not read.",
            )

    def create_error(self, line_number: int, cause: str) -> LatechunkError:
        return LatechunkError(f"{self._file.name}, line {line_number}, {cause}")

    def create_row(self, first_line: int, last_line: int, fields: dict[str, Any] | str) -> TableRow:
        is_single = first_line == last_line
        lines = f"line {first_line}" if is_single else f"lines {first_line} to {last_line}"
        position = self._raw_stream.tell() if self._raw_stream.seekable() else 0
        return TableRow(f"{self._file.name}, {lines}", fields, position)


def match_columns(names: Collection[str], column: str) -> list[str]:
    """Return the `names` equal to `column`, or else those equal but for case and padding."""
    exact = [name for name in names if name == column]
    return exact or [name for name in names if name.strip().casefold() == column.casefold()]


def resolve_columns(names: Collection[str], config: ReaderConfig) -> tuple[str | None, str]:
    """Return the id column, if there is one, and the text column."""
    ids = match_columns(names, config.id_column or "id")
    texts = match_columns(names, config.text_column)
    for matches, column in ((ids, config.id_column or "id"), (texts, config.text_column)):
        if len(matches) > 1:
            raise LatechunkError(f"has the column {column} {len(matches)} times")
    if not texts or (config.id_column and not ids):
        option, expected = ("id", config.id_column) if texts else ("text", config.text_column)
        raise LatechunkError(
            f"has no column {expected}, but {format_value(list(names))}: choose one with "
            f"--{option}-column"
        )
    return next(iter(ids), None), texts[0]


def resolve_metadata_columns(
    names: Collection[str], config: ReaderConfig, is_header: bool = False
) -> dict[str, str | None]:
    """Map each metadata column to the one of `names` that holds it, or to None for a null.

    With `is_header`, `names` must include all of `config.metadata_columns`.
    """
    resolved: dict[str, str | None] = {}
    requested = config.metadata_columns
    for column in (
        *requested,
        *(c for c in config.stored_columns if not find_column(requested, c)),
    ):
        matches = match_columns(names, column)
        if len(matches) > 1:
            raise LatechunkError(f"has the column {column} {len(matches)} times")
        if not matches and is_header and column in requested:
            raise LatechunkError(
                f"has no column {column} for --metadata-columns, but {format_value(list(names))}"
            )
        if matches or column in requested:
            resolved[column] = next(iter(matches), None)
    return resolved


def format_value(value: object) -> str:
    """Return an abbreviated `repr` of `value` for an error message."""
    return "null" if value is None else reprlib.repr(value)
