"""Each document's metadata during a job. It stays in the catalog until a shard is written."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import batched
from typing import Any

import pyarrow as pa

from latechunk.corpus.storage.catalog import Catalog
from latechunk.corpus.storage.metadata import (
    CONVERSION_ERRORS,
    PAGE_COLUMN,
    MetadataValue,
    create_column,
    find_column,
    validate_type,
    widen_type,
)
from latechunk.errors import LatechunkError

# The limit is low because the values are repeated in each of the document's rows.
_MAX_DOCUMENT_BYTES = 65_536
_BATCH_ROWS = 256


class InvalidMetadataError(LatechunkError):
    """A document's metadata cannot be stored. The message continues the document's name."""


class MetadataStore:
    """The column types of an index, and the values in its `catalog`.

    Args:
        on_schema_change: Is called before a column is added or widened.
    """

    def __init__(self, catalog: Catalog, on_schema_change: Callable[[], None]) -> None:
        self._catalog, self._on_schema_change = catalog, on_schema_change
        self.columns: dict[str, pa.DataType] = {}

    def encode_values(self, values: Mapping[str, Any]) -> bytes:
        """Serialize `values` for the catalog, which is private to this process."""
        return pickle.dumps({name: value for name, value in values.items() if value is not None})

    def read_values(self, document_name: str) -> dict[str, Any]:
        encoded = self._catalog.get_metadata(document_name) if self.columns else None
        return pickle.loads(encoded) if encoded else {}

    def merge_values(
        self, document_name: str | None, updates: Mapping[str, MetadataValue]
    ) -> bytes | None:
        """Return the encoded values of `document_name` with `updates`, or None if none differs.

        Columns are added and widened as needed.

        Raises:
            InvalidMetadataError: No column has changed then.
        """
        if not updates:
            return None
        stored = self.read_values(document_name) if document_name else {}
        columns, merged, is_changed = dict(self.columns), dict(stored), False
        for input_name, update in updates.items():
            name = find_column(columns, input_name) or input_name
            try:
                column_type = self._resolve_type(name, update)
                if pa.types.is_null(column_type):
                    continue
                value = update.text if update.text and column_type == pa.string() else update.value
                old, new = create_column([stored.get(name), value], column_type).to_pylist()
            except CONVERSION_ERRORS as error:
                raise InvalidMetadataError(
                    f"has a value of {name} that cannot be stored: {error!s:.300}"
                ) from error
            columns[name], merged[name] = column_type, new
            if name == PAGE_COLUMN:
                old, new = old is None, new is None
            is_changed |= repr(old) != repr(new)  # NaN does not equal itself
        encoded = self.encode_values(merged) if is_changed else None
        if encoded and (size := len(encoded)) > _MAX_DOCUMENT_BYTES:
            raise InvalidMetadataError(
                f"has {size:,} bytes of metadata, and the limit is {_MAX_DOCUMENT_BYTES:,}"
            )
        if columns != self.columns:
            self._on_schema_change()
            self.columns = columns
        return encoded

    def append_columns(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `batches`, each followed by its document's metadata."""
        for batch in batches:
            for start in range(0, len(batch), _BATCH_ROWS):
                rows = batch.slice(start, _BATCH_ROWS)
                names = rows["document"].dictionary_encode()
                documents = list(map(self.read_values, names.dictionary.to_pylist()))
                columns = [
                    create_column([d.get(name) for d in documents], column_type).take(names.indices)
                    for name, column_type in self.columns.items()
                ]
                yield pa.record_batch([*rows.columns, *columns], schema=schema)

    def _resolve_type(self, name: str, update: MetadataValue) -> pa.DataType:
        """Return the type that the column `name` needs for its stored values and `update`."""
        stored_type = self.columns.get(name, pa.null())
        if update.value is None and name in self.columns:
            return stored_type
        value_type = pa.infer_type([update.value]) if update.type is None else update.type
        column_type = widen_type(stored_type, value_type)
        if column_type != stored_type:
            validate_type(column_type)
            if name in self.columns:  # float64, for one, cannot hold every int64
                for page in batched(self._catalog.iter_metadata(), _BATCH_ROWS):
                    create_column([pickle.loads(values).get(name) for values in page], column_type)
        return column_type
