"""The metadata columns of an index: their names, their types, and the conversion of values."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from latechunk.errors import LatechunkError

CHUNK_COLUMNS = ("document", "chunk", "start", "end", "text", "vector")
"""The columns that every index has."""

PAGE_COLUMN = "page_number"
"""It is stored as a metadata column, but is never read from a table, and varies in a document."""

CONVERSION_ERRORS = (pa.ArrowException, ArithmeticError, RecursionError, TypeError, ValueError)

# Each distinct key of a JSON object is a Parquet column in every shard.
_MAX_TYPE_CHARACTERS = 8192
_PLAIN_TYPES = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}

type ColumnTypes = Mapping[str, pa.DataType]


class MetadataValue(NamedTuple):
    value: Any
    type: pa.DataType | None = None
    """The type of its column in the input. The default is inferred from `value`."""
    text: str | None = None
    """The CSV field that `value` was parsed from, which a string column stores instead."""


def validate_column_names(names: Sequence[str]) -> None:
    """Raise unless `names` can be added to an index. DuckDB ignores letter case in them."""
    seen = set()
    for name in names:
        if not name or not name.isprintable() or name != name.strip():
            raise LatechunkError(f"--metadata-columns {name!r} is blank, padded or not printable")
        if name.casefold() in (*CHUNK_COLUMNS, PAGE_COLUMN):
            raise LatechunkError(
                f"--metadata-columns {name}: the index has its own column of that name. Rename "
                "the column in the input."
            )
        if name.casefold() in seen:
            raise LatechunkError(f"--metadata-columns has {name} twice")
        seen.add(name.casefold())


def find_column(names: Iterable[str], name: str) -> str | None:
    """Return the one of `names` that equals `name` but for letter case."""
    return next((other for other in names if other.casefold() == name.casefold()), None)


def drop_page_column[T](columns: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in columns.items() if name != PAGE_COLUMN}


def merge_columns(shard_columns: Iterable[ColumnTypes]) -> dict[str, pa.DataType]:
    """Return the columns of a whole index. Its shards differ only while a job changes them."""
    merged: dict[str, pa.DataType] = {}
    for columns in shard_columns:
        for name, column_type in columns.items():
            try:
                merged[name] = widen_type(merged.get(name, column_type), column_type)
            except TypeError as error:
                raise LatechunkError(f"a shard's column {name} is incompatible: {error}") from None
    return merged


def widen_type(stored: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return a type for the values of both types. For unrelated scalars, that is string."""
    if pa.types.is_dictionary(other):
        other = other.value_type
    other = _PLAIN_TYPES.get(other, other)
    if stored == other:
        return stored
    if all(getattr(column_type, "tz", None) for column_type in (stored, other)):
        other = pa.timestamp(other.unit, stored.tz)
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"value": column_type}) for column_type in (stored, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    if pa.types.is_nested(stored) or pa.types.is_nested(other):
        raise TypeError(f"its type is {other}, and that of the column is {stored}")
    return pa.string()


def validate_type(column_type: pa.DataType) -> None:
    """Raise one of `CONVERSION_ERRORS` unless a shard can store `column_type`."""
    if len(str(column_type)) > _MAX_TYPE_CHARACTERS:
        raise ValueError(
            f"the keys and types of its objects exceed {_MAX_TYPE_CHARACTERS:,} characters"
        )
    stream = pa.BufferOutputStream()
    pq.write_table(pa.table({"value": pa.nulls(1, column_type)}), stream)
    try:
        pq.read_schema(pa.BufferReader(stream.getvalue()))
    except OSError as error:
        raise ValueError("it is nested too deeply for Parquet") from error


def create_column(values: Sequence[Any], column_type: pa.DataType) -> pa.Array:
    """Convert `values`, whose own types were widened to `column_type`."""
    if column_type == pa.string():
        values = [v if v is None or isinstance(v, str) else _format_scalar(v) for v in values]
    return pa.array(values, column_type)


def _format_scalar(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
