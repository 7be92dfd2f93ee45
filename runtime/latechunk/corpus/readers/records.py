"""Read a file's documents: the whole of a text file, or each record of a table."""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from uuid import UUID

from latechunk.corpus.readers.metadata_reader import MetadataReader
from latechunk.corpus.readers.table_rows import (
    BlankInputError,
    ReaderConfig,
    TableRow,
    format_value,
    resolve_columns,
)
from latechunk.corpus.readers.tables import READERS
from latechunk.corpus.storage.metadata import MetadataValue
from latechunk.corpus.storage.pages import PAGED_METADATA
from latechunk.corpus.storage.shard import compute_digest
from latechunk.errors import LatechunkError
from latechunk.io.documents.extractor import extract_text, find_missing_library
from latechunk.io.file_formats import DOCUMENT_SUFFIXES, TEXT_SUFFIXES
from latechunk.io.files import InputFile, find_files
from latechunk.utils.terminal import sanitize_line

MAX_ID_CHARACTERS = 4096
"""The limit is low because an id is repeated in each of its document's rows."""

_SUFFIXES = {
    "text": TEXT_SUFFIXES,
    "jsonl": (".jsonl", ".ndjson"),
    "csv": (".csv", ".tsv"),
    "parquet": (".parquet",),
    **DOCUMENT_SUFFIXES,
}

_FORMATS = {suffix: name for name, group in _SUFFIXES.items() for suffix in group}
_FORMATS[".json"] = "jsonl"  # only when it is named: in a directory, most are configuration

_INTEGRAL_FLOAT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")


@dataclass(frozen=True)
class Record:
    name: str
    content: str | list[str]
    digest: str
    source_location: str
    """The file and line, for error messages."""
    byte_count: int
    """The approximate size in its file, for the progress bar."""
    key: str = ""
    """Identifies it within its file, however that file's path is written. Empty for a text file."""
    raw_id: str | None = None
    """The id before normalization, such as `101.0`. None if it is named after its file."""
    metadata: Mapping[str, MetadataValue] = field(default_factory=dict)
    warning: str | None = None
    """Is reported if the record is embedded."""


def list_suffixes(config: ReaderConfig, with_documents: bool = False) -> list[str]:
    """Return the suffixes to search a directory for, given `config.format`.

    `with_documents` adds those of HTML, PDF and DOCX, if their libraries are installed.
    """
    excluded = () if with_documents and not find_missing_library() else DOCUMENT_SUFFIXES
    format_names = [config.format] if config.format else [n for n in _SUFFIXES if n not in excluded]
    return [suffix for format_name in format_names for suffix in _SUFFIXES[format_name]]


def read_records(file: InputFile, config: ReaderConfig) -> Iterator[Record | LatechunkError]:
    """Yield the records of `file`, and an error in place of each invalid one.

    An error that affects the whole file is the last item.
    """
    format_name = config.format or _FORMATS.get(file.suffix, "text" if file.filesystem else "jsonl")
    try:
        if format_name not in READERS:
            yield _read_whole_file(file, format_name, config)
            return
        with file.wrap_read_errors():
            position, metadata_reader = 0, MetadataReader(file, config, format_name == "csv")
            for row_number, row in enumerate(READERS[format_name](file, config), 1):
                try:
                    record = _create_record(
                        row, file, row_number, config, row.position - position, format_name
                    )
                    metadata = metadata_reader.read_values(row)
                    yield replace(record, metadata=metadata) if metadata else record
                except LatechunkError as error:
                    yield LatechunkError(f"{row.source_location}, {error}")
                position = row.position
    except LatechunkError as error:
        yield error


def read_texts(patterns: Iterable[str]) -> Iterator[str]:
    """Yield the text of each document in the files that match `patterns`.

    An invalid record raises, because a measurement on part of a corpus would mislead.
    """
    config = ReaderConfig()
    listing = find_files(patterns, list_suffixes(config))
    if listing.skipped:
        print(f"latechunk: {sanitize_line(listing.describe_skipped())}", file=sys.stderr)
    for file in listing.files:
        for record in read_records(file, config):
            if isinstance(record, BlankInputError):
                continue
            if isinstance(record, LatechunkError):
                names_option = re.search(r" --[a-z]", str(record))
                note = " (only `latechunk embed` has this option: convert the file)"
                raise LatechunkError(f"{record}{note}") if names_option else record
            yield record.content if isinstance(record.content, str) else "".join(record.content)


def _read_whole_file(file: InputFile, format_name: str, config: ReaderConfig) -> Record:
    warning = None
    if format_name == "text":
        text = file.read_text(config.encoding, allow_markup=bool(config.format))
        if not file.filesystem and not text.strip():
            raise BlankInputError(file)
    else:
        text, scanned_pages = extract_text(file, format_name, config.encoding)
        if scanned_pages:
            warning = (
                f"{file.name} has images but no text on the pages {format_value(scanned_pages)}. "
                "If they are scans, run OCR on it."
            )
    digest = compute_digest(text)
    name, key = (file.name, "") if file.filesystem else (f"stdin:{digest}",) * 2
    metadata = PAGED_METADATA if format_name == "pdf" else {}
    return Record(name, text, digest, file.name, file.size, key, None, metadata, warning)


def _create_record(
    row: TableRow,
    file: InputFile,
    row_number: int,
    config: ReaderConfig,
    byte_count: int,
    format_name: str,
) -> Record:
    if isinstance(row.fields, str):
        raise LatechunkError(row.fields)
    try:
        id_column, text_column = resolve_columns(row.fields, config)
    except LatechunkError:
        _reject_nested_records(row.fields, config)
        raise
    content = row.fields[text_column]
    chunks = content if isinstance(content, list) else [content]
    for chunk in chunks:
        if not isinstance(chunk, str):
            raise LatechunkError(
                f"has {format_value(chunk)} in {text_column}, which must be a string or a "
                "list of strings"
            )
    digest = compute_digest(content)
    # Two text columns of one table are two sets of documents.
    column = "" if config.text_column.casefold() == "text" else f"{config.text_column!a} "
    value = None if id_column is None else row.fields[id_column]
    if format_name == "csv" and value is not None:
        value = _parse_csv_id(value)
    if id_column is None or value is None or (isinstance(value, float) and math.isnan(value)):
        # Another pipe's first record is not a new version of this one's.
        name = f"{file.name}:{row_number}" if file.filesystem else f"stdin:{digest}"
        key = f"{column}:{row_number}" if file.filesystem else name
        return Record(name, content, digest, row.source_location, byte_count, key)
    name = _format_id(value, id_column)
    raw_id = row.fields[id_column].strip() if format_name == "csv" else name
    return Record(
        name, content, digest, row.source_location, byte_count, f"{column}={name}", raw_id
    )


def _reject_nested_records(fields: dict[str, object], config: ReaderConfig) -> None:
    for name, value in fields.items():
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first, dict) and config.text_column in first:
            raise LatechunkError(
                f"has its records nested in the field {format_value(name)}: save that array alone"
            )


def _parse_csv_id(text: str) -> str | None:
    """Normalize an untyped id: an empty field is null, and pandas writes 101 as `101.0`."""
    integral_float = _INTEGRAL_FLOAT.fullmatch(text.strip())
    return integral_float[1] if integral_float else text.strip() or None


def _format_id(value: object, column: str) -> str:
    # pandas turns integers into floats as soon as one is missing.
    is_integral_float = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    is_integral_decimal = isinstance(value, Decimal) and value == value.to_integral_value()
    if isinstance(value, float | Decimal) and (is_integral_float or is_integral_decimal):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int | UUID):
        raise LatechunkError(
            f"has {format_value(value)} as its {column}, which must be a string or an integer"
        )
    name = str(value).strip()
    if len(name) > MAX_ID_CHARACTERS:
        raise LatechunkError(
            f"has {len(name):,} characters in its {column}, and the limit is {MAX_ID_CHARACTERS:,}"
        )
    if not name or name.encode(errors="ignore").decode() != name:
        raise LatechunkError(
            f"has {format_value(value)} as its {column}, which is blank or not valid Unicode"
        )
    return name
