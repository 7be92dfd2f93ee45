"""Select the metadata of a table's rows, with the type of each column."""

import math
from contextlib import suppress

import pyarrow as pa

from latechunk.corpus.readers.csv_reader import read_csv_rows
from latechunk.corpus.readers.csv_types import narrow_types, parse_field
from latechunk.corpus.readers.table_rows import ReaderConfig, TableRow, resolve_metadata_columns
from latechunk.corpus.storage.metadata import MetadataValue, find_column
from latechunk.errors import LatechunkError
from latechunk.io.files import InputFile


class MetadataReader:
    def __init__(self, file: InputFile, config: ReaderConfig, is_csv: bool) -> None:
        self._file, self._config, self._is_csv = file, config, is_csv
        self._csv_types: dict[str, list[pa.DataType]] | None = None

    def read_values(self, row: TableRow) -> dict[str, MetadataValue]:
        """Return the metadata of `row`, by the index's column names."""
        values, fields = {}, {} if isinstance(row.fields, str) else row.fields
        for name, input_name in resolve_metadata_columns(fields, self._config).items():
            value = None if input_name is None else fields[input_name]
            if self._is_csv and isinstance(value, str):
                values[name] = self._parse_csv_field(name, value.strip())
            else:
                is_missing = isinstance(value, float) and math.isnan(value)  # as pandas writes it
                values[name] = MetadataValue(
                    None if is_missing else value, row.types.get(input_name or "")
                )
        return values

    def _parse_csv_field(self, name: str, text: str) -> MetadataValue:
        if not text:
            return MetadataValue(None)
        stored_types = self._config.stored_columns
        stored_type = stored_types.get(find_column(stored_types, name) or name)
        if stored_type == pa.string() or (stored_type is None and not self._file.filesystem):
            return MetadataValue(text, pa.string())
        if self._csv_types is None:  # a pipe cannot be read twice
            self._csv_types = self._infer_csv_types() if self._file.filesystem else {}
        if types := narrow_types(text, self._csv_types.get(name)):
            return MetadataValue(parse_field(text, types[0]), types[0], text)
        return MetadataValue(text, pa.string())

    def _infer_csv_types(self) -> dict[str, list[pa.DataType]]:
        """Read the whole file, because its last row can be the first that is not a number."""
        candidates: dict[str, list[pa.DataType]] = {}
        with suppress(LatechunkError), self._file.wrap_read_errors():  # the main pass reports it
            for row in read_csv_rows(self._file, self._config):
                if isinstance(row.fields, str):
                    continue
                for name, input_name in resolve_metadata_columns(row.fields, self._config).items():
                    if input_name and (text := row.fields[input_name].strip()):
                        candidates[name] = narrow_types(text, candidates.get(name))
        return candidates
