"""Select documents by their metadata, before they are ranked."""

from collections.abc import Callable, Collection, Mapping
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latechunk.corpus.readers.table_rows import format_value
from latechunk.corpus.storage.metadata import CONVERSION_ERRORS, ColumnTypes, find_column
from latechunk.errors import LatechunkError
from latechunk.utils.array_types import Array


class MetadataFilter:
    """The `where` argument of `Index.search`, validated against the index's `columns`."""

    def __init__(self, where: Mapping[str, Any], columns: ColumnTypes) -> None:
        if not isinstance(where, Mapping):
            raise LatechunkError(f"where={format_value(where)} must map column names to values")
        self._conditions = []
        for given_name, accepted in where.items():
            if not (name := find_column(columns, str(given_name))):
                available = ", ".join(columns) or "none (see `embed --metadata-columns`)"
                raise LatechunkError(
                    f"cannot filter by {given_name!r}: the index's metadata columns are {available}"
                )
            is_many = isinstance(accepted, Collection) and not isinstance(
                accepted, str | bytes | Mapping
            )
            value_type = columns[name].value_type if _is_list(columns[name]) else columns[name]
            if pa.types.is_nested(value_type):
                raise LatechunkError(f"cannot filter by {name}, whose type is {columns[name]}")
            values = [
                _convert_value(v, name, value_type) for v in (accepted if is_many else [accepted])
            ]
            self._conditions.append((name, columns[name], values))

    def compute_mask(
        self, read_column: Callable[[str, pa.DataType], pa.Array], is_live: Array
    ) -> Array:
        """Return which `is_live` documents match. `read_column` gives a value for each of them."""
        mask = is_live.copy()
        for name, column_type, values in self._conditions:
            mask &= _match_values(read_column(name, column_type), values)
        return mask


def _match_values(column: pa.Array, values: list[pa.Array]) -> Array:
    if _is_list(column.type):
        matches = np.zeros(len(column), bool)
        if any(value.null_count for value in values):
            matches |= column.is_null().to_numpy(zero_copy_only=False)
        # Unlike `list_parent_indices`, this skips the elements that a null list may cover.
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        parents = np.repeat(np.arange(len(column)), lengths)
        matches[parents[_match_values(column.flatten(), values)]] = True
        return matches
    if not values or pa.types.is_null(column.type):
        return np.full(len(column), any(value.null_count for value in values))
    is_match = pc.is_in(getattr(column, "storage", column), pa.concat_arrays(values))
    return np.asarray(is_match.to_numpy(zero_copy_only=False))


def _convert_value(value: Any, name: str, value_type: pa.DataType) -> pa.Array:
    """Return an array of `value` as `value_type`. A string is parsed."""
    try:
        if value_type == pa.uuid() and value is not None:
            value = UUID(str(value)).bytes
        given = pa.array([value])
        if pa.types.is_null(value_type):  # the elements of lists that are all empty
            return given
        converted = given.cast(getattr(value_type, "storage_type", value_type))
        is_exact = value is None or isinstance(value, str) or pa.types.is_floating(value_type)
        if not is_exact and not converted.cast(given.type).equals(given):
            raise ValueError("it would be rounded")
    except CONVERSION_ERRORS as error:
        raise LatechunkError(
            f"cannot filter by {name}={format_value(value)}, because that column's type is "
            f"{value_type}: {error!s:.300}"
        ) from error
    return converted


def _is_list(column_type: pa.DataType) -> bool:
    return isinstance(column_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
