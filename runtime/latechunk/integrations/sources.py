"""Identify the source document of a framework's chunks, and group the chunks by it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from latechunk.errors import LatechunkError


def validate_source_keys(source_keys: str | Sequence[str] | None) -> tuple[str, ...] | None:
    """Return `source_keys` as a tuple. None selects the framework's default."""
    if source_keys is None:
        return None
    keys = (source_keys,) if isinstance(source_keys, str) else source_keys
    if not (isinstance(keys, Sequence) and keys and all(isinstance(key, str) for key in keys)):
        raise LatechunkError(
            f"source_keys={source_keys!r} must be a metadata key or a non-empty list of them"
        )
    return tuple(keys)


def format_source(metadata: Mapping[str, Any], keys: Iterable[str], chunk_index: int) -> str:
    """Return the values of `keys` in `metadata` as a source id, such as `source='a.txt'`.

    The id is text because a value may be unhashable. `chunk_index` labels a missing key's error.
    """
    fields = []
    for key in keys:
        if metadata.get(key) in (None, ""):
            raise LatechunkError(
                f"chunk {chunk_index} has no value for the metadata key {key!r}: set source_keys "
                f"to the keys that identify its document (its keys are {list(metadata)})"
            )
        fields.append(f"{key}={metadata[key]!r}")
    return ", ".join(fields)


def group_indices[Key: Hashable](keys: Iterable[Key]) -> dict[Key, list[int]]:
    """Return the ascending indices at which each of `keys` occurs, in order of first occurrence."""
    groups: dict[Key, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups
