"""Infer the type of a CSV column. A field such as `007` is a string, because 7 would lose text."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from typing import Any

import pyarrow as pa

_INTEGER = r"(0|-?[1-9][0-9]{0,14})"  # float64 holds these exactly
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_TIMESTAMP = _DATE + r"[T ][0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]{1,6})?)?"
_FLOAT = (
    r"(?=.{,24}$)-?(0|[1-9][0-9]{0,14})\.[0-9]{1,20}([eE][+-]?[0-9]{1,2})?|-?[1-9][eE][+-][0-9]{2}"
)

# In order of preference.
_SYNTAX: dict[pa.DataType, tuple[re.Pattern[str], Callable[[str], Any]]] = {
    pa.int64(): (re.compile(r"0|-?[1-9][0-9]{0,17}"), int),
    pa.float64(): (re.compile(f"{_INTEGER}|{_FLOAT}"), float),
    pa.bool_(): (re.compile("(?ai)true|false"), lambda text: text.lower() == "true"),
    pa.date32(): (re.compile(_DATE), date.fromisoformat),
    pa.timestamp("us"): (re.compile(f"{_TIMESTAMP}|{_DATE}"), datetime.fromisoformat),
    pa.timestamp("us", "UTC"): (
        re.compile(_TIMESTAMP + r"(Z|[+-][0-9]{2}(:?[0-9]{2})?)"),
        datetime.fromisoformat,
    ),
}


def parse_field(text: str, column_type: pa.DataType) -> Any:
    """Return `text` as a value of `column_type`, or None if it is not one."""
    pattern, parse = _SYNTAX[column_type]
    with suppress(ValueError):
        return parse(text) if pattern.fullmatch(text) else None
    return None


def narrow_types(text: str, candidates: list[pa.DataType] | None = None) -> list[pa.DataType]:
    """Return the `candidates`, by default all but string, that the nonempty `text` is valid as."""
    types = _SYNTAX if candidates is None else candidates
    return [column_type for column_type in types if parse_field(text, column_type) is not None]
