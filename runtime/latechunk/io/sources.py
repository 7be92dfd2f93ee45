"""A source is the URI of the file that a document came from, without credentials."""

import os
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

PIPE_SOURCE = "pipe:"
"""The source of standard input and any other pipe. The id prefix is appended to it."""

_FILE_SCHEME = "file://"


def create_local_source(path: str | Path) -> str:
    """Return the absolute URI of `path`. Symbolic links stay, because they may be retargeted."""
    normalized = os.path.normpath(Path(path).absolute())
    if ".." in Path(path).parts and os.path.realpath(path) != os.path.realpath(normalized):
        normalized = os.path.realpath(path)
    return Path(normalized).as_uri()


def get_local_path(source: str) -> Path | None:
    """Return the path of a local `source`, and None for any other."""
    if not source.startswith(_FILE_SCHEME):
        return None
    return Path(os.fsdecode(unquote_to_bytes(source.removeprefix(_FILE_SCHEME))))


def resolve_source(source: str) -> str:
    """Return a URI that is equal for all sources that currently refer to the same file."""
    path = get_local_path(source)
    return Path(os.path.realpath(path)).as_uri() if path else source


def is_deleted_file(source: str) -> bool:
    """Return whether `source` is a local file that is known not to exist."""
    try:
        if path := get_local_path(source):
            path.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def relocate_source(source: str, old_index: str, new_index: str) -> str:
    """Return the new URI of `source` if its directory has moved along with the index.

    `old_index` and `new_index` are the index's recorded and current URIs.
    """
    path, old_directory, new_directory = map(get_local_path, (source, old_index, new_index))
    if not (path and old_directory and new_directory) or old_directory == new_directory:
        return source
    moved = create_local_source(new_directory / os.path.relpath(path, old_directory))
    has_moved = is_deleted_file(path.parent.as_uri()) and not is_deleted_file(
        moved.rpartition("/")[0]
    )
    return moved if has_moved else source


def format_source(source: str) -> str:
    """Return `source` as a user would write it."""
    if source.startswith(PIPE_SOURCE):
        return "a pipe"
    is_local = source.startswith(_FILE_SCHEME)
    return unquote(source.removeprefix(_FILE_SCHEME)) if is_local else source
