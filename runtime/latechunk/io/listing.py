"""Walk and glob an fsspec file system. A directory that cannot be listed is an error.

fsspec's own `glob` and `find` omit such a directory, and do not follow symbolic links.
"""

import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

Entry = dict[str, Any]
"""As returned by fsspec's `info`."""


def walk_files(filesystem: Any, directory: str) -> Iterator[Entry]:
    """Yield the visible files below `directory`, with files before subdirectories."""
    for _, entries in _walk_directories(filesystem, directory):
        yield from (entry for entry in entries if entry["type"] == "file" and _is_visible(entry))


def match_glob(filesystem: Any, directory: str, segments: Sequence[str]) -> Iterator[Entry]:
    """Yield the entries below `directory` whose relative path matches the pattern's `segments`.

    As in a shell, a wildcard matches a hidden name only if its segment starts with a dot.
    """
    if list(segments) == ["**"]:
        yield from walk_files(filesystem, directory)
    elif segments[0] == "**":
        for _, entries in _walk_directories(filesystem, directory):
            yield from _match_entries(filesystem, entries, segments[1:])
    else:
        yield from _match_entries(filesystem, list_directory(filesystem, directory), segments)


def list_directory(filesystem: Any, directory: str) -> list[Entry]:
    """Return the children of `directory` by name, with the types of their link targets."""
    entries = []
    for entry in filesystem.ls(directory, detail=True):
        # An object store also lists the directory's marker, or an object of the same name.
        if entry["name"].rstrip("/") == directory.rstrip("/"):
            if not (entry["type"] == "file" and entry["name"].endswith("/") and entry["size"]):
                continue
        elif entry.get("islink") and isinstance(filesystem, LocalFileSystem):
            # A dangling link counts as a file, so that reading it reports the error.
            entry = entry | {"type": "directory" if Path(entry["name"]).is_dir() else "file"}
        entries.append(entry)
    return sorted(entries, key=lambda entry: entry["name"])


def _walk_directories(filesystem: Any, root: str) -> Iterator[tuple[str, list[Entry]]]:
    is_local = isinstance(filesystem, LocalFileSystem)
    stack, links, visited = [root], list[str](), set[str]()
    while stack or links:
        # Links come last, so that a directory that is also reachable directly keeps that path.
        directory = stack.pop() if stack else links.pop(0)
        if (resolved := os.path.realpath(directory) if is_local else directory) in visited:
            continue
        visited.add(resolved)
        entries = list_directory(filesystem, directory)
        yield directory, entries
        children = [e for e in entries if e["type"] == "directory" and _is_visible(e)]
        stack += [child["name"] for child in reversed(children) if not child.get("islink")]
        links += [child["name"] for child in children if child.get("islink")]


def _match_entries(
    filesystem: Any, entries: list[Entry], segments: Sequence[str]
) -> Iterator[Entry]:
    segment, *remaining = segments
    for entry in entries:
        name = _get_basename(entry)
        if not fnmatchcase(name, segment) or not (_is_visible(entry) or segment.startswith(".")):
            continue
        if not remaining:
            yield entry
        elif entry["type"] == "directory":
            yield from match_glob(filesystem, entry["name"], remaining)


def _get_basename(entry: Entry) -> str:
    return str(entry["name"]).rstrip("/").rpartition("/")[2]


def _is_visible(entry: Entry) -> bool:
    return not _get_basename(entry).startswith(".")
