"""Find and open input files: paths, directories, globs, URLs and standard input."""

import io
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from os.path import relpath
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate, infer_compression

from latechunk.errors import LatechunkError
from latechunk.io.decoding import MAX_CHARACTERS, Decoder
from latechunk.io.file_formats import (
    DOCUMENT_SUFFIXES,
    SIGNATURE_BYTES,
    TEXT_SUFFIXES,
    reject_unsupported_format,
)
from latechunk.io.listing import Entry, list_directory, match_glob, walk_files
from latechunk.io.sources import (
    PIPE_SOURCE,
    create_local_source,
    get_local_path,
    is_deleted_file,
    resolve_source,
)
from latechunk.io.urls import redact_message, redact_url, split_chain

_HTTP_SCHEMES = ("http://", "https://")


@dataclass(frozen=True, slots=True)
class InputFile:
    name: str
    """The path as the user wrote it, with URL credentials redacted."""
    path: str
    filesystem: Any
    """An fsspec file system, or None for a pipe, which fsspec cannot open."""
    size: int = 0
    source: str = PIPE_SOURCE

    @property
    def suffix(self) -> str:
        """The lowercase suffix, without that of the compression: `.csv` for `a.CSV.gz`."""
        name = PurePosixPath(self._get_name_without_query().lower())
        return (name.with_suffix("") if self.compression else name).suffix

    @property
    def compression(self) -> str | None:
        compression: str | None = infer_compression(self._get_name_without_query())
        return (
            None if compression == "zip" else compression
        )  # fsspec would read its first member alone

    @contextmanager
    def open(
        self, allow_markup: bool = False, document_format: str | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """Yield the decompressed stream and the underlying raw stream.

        A format such as PDF is rejected by name, unless it is `document_format`. So is HTML,
        unless `allow_markup` is set.
        """
        with ExitStack() as stack:
            if self.filesystem:
                if self.filesystem.dircache and self.filesystem.isdir(self.path):
                    # s3fs reads an object as empty while it has cached a prefix of that name.
                    self.filesystem.invalidate_cache()
                raw_stream = stack.enter_context(self.filesystem.open(self.path, "rb"))
            else:  # unbuffered, so that a read returns what has arrived
                pipe = os.dup(sys.stdin.fileno()) if self.path == "-" else self.path
                raw_stream = stack.enter_context(io.FileIO(pipe))
            decompressed = fsspec.compression.compr[self.compression](raw_stream, mode="r")
            content = io.BufferedReader(_RawStreamAdapter(stack.enter_context(decompressed)))
            signature = content.peek(SIGNATURE_BYTES)[:SIGNATURE_BYTES]
            reject_unsupported_format(
                self.name, self.suffix, signature, allow_markup, document_format
            )
            yield content, raw_stream

    def read_text(self, encoding: str = "utf-8", allow_markup: bool = False) -> str:
        """Return the whole file, decoded with `encoding`. `allow_markup` is as in `open`."""
        with self.wrap_read_errors(), self.open(allow_markup) as (content, _):
            decoder = Decoder(content, encoding)
            text = decoder.read()
        if encoding_error := decoder.find_encoding_error(text):
            raise LatechunkError(f"{self.name}, line {encoding_error[0] + 1}, {encoding_error[1]}")
        if len(text) > MAX_CHARACTERS:
            raise LatechunkError(f"{self.name} exceeds the limit of {MAX_CHARACTERS:,} characters")
        return text

    def wrap_read_errors(self) -> AbstractContextManager[None]:
        """Convert any exception in the block to a `LatechunkError` that names this file."""
        return _wrap_errors(f"could not read {self.name}", self.path)

    def _get_name_without_query(self) -> str:
        return self.name.partition("?")[0] if self.name.startswith(_HTTP_SCHEMES) else self.name


class InputPattern:
    """One path, directory, glob or URL from the command line."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._is_url = "://" in pattern
        self._root: str
        self._filesystem, self._root = (
            fsspec.url_to_fs(pattern) if self._is_url else (LocalFileSystem(), pattern)
        )
        self._is_local = isinstance(self._filesystem, LocalFileSystem)
        self._is_http = self._root.startswith(_HTTP_SCHEMES)
        self._scopes: list[re.Pattern[str]] = []
        self._url_prefix = "" if self._is_local else self._build_url_prefix()

    def iter_files(self) -> Iterator[tuple[InputFile, bool]]:
        """Yield each file, and whether it was named itself rather than through its directory."""
        for given_path, match in self._find_matches():
            if match["type"] == "directory":
                for entry in walk_files(self._filesystem, match["name"]):
                    path = Path(given_path, relpath(entry["name"], match["name"]))
                    yield self._create_file(str(path), entry), False
            else:
                yield self._create_file(str(Path(given_path)), match), True

    def is_missing_source(self, source: str) -> bool:
        """Return whether this directory or glob covers `source`, and that file no longer exists."""
        if self._is_local:
            paths = filter(None, map(get_local_path, (source, resolve_source(source))))
            return any(self._is_in_scope(str(path)) for path in paths) and is_deleted_file(source)
        prefix = redact_url(self._url_prefix)
        path = source.removeprefix(prefix)
        if self._is_http or not source.startswith(prefix) or not self._is_in_scope(path):
            return False
        with _wrap_errors(f"could not list {source}", self._pattern):
            try:
                self._filesystem.info(path)
            except FileNotFoundError:
                return True
        return False

    def _is_in_scope(self, path: str) -> bool:
        paths = [path, *map(str, PurePosixPath(path).parents)]
        return any(scope.match(candidate) for scope in self._scopes for candidate in paths)

    def _find_matches(self) -> list[tuple[str, Entry]]:
        filesystem, root = self._filesystem, self._root
        if filesystem.exists(root):
            entry = filesystem.info(root)
            directories = self._find_shadowed_directory(entry)
            is_marker = directories and not entry["size"]
            matches = directories if is_marker else [entry, *directories]
            if matches[-1]["type"] == "directory":
                self._add_scope(entry["name"], "")
            return [(root, match) for match in matches]
        literal_prefix, *wildcards = re.split(r"(?=(?<![^/])[^/]*[*?\[])", root, maxsplit=1)
        matches = []
        if self._is_http:  # a wildcard matches the links of a page
            matches = [filesystem.info(url) for url in sorted(filesystem.glob(root))]
        elif wildcards and filesystem.exists(
            directory := filesystem._strip_protocol(literal_prefix or ".")
        ):
            segments = PurePosixPath(wildcards[0]).parts
            self._add_scope(directory, "/".join(segments))
            matches = list(match_glob(filesystem, directory, segments))
        if not matches:
            cause = ", or the server rejects the request" if self._is_http else ""
            raise LatechunkError(f"{redact_url(self._pattern)} does not exist{cause}")
        matches.sort(key=lambda match: match["name"])
        is_relative = not self._is_url and not Path(root).is_absolute()
        return [(relpath(m["name"]) if is_relative else m["name"], m) for m in matches]

    def _find_shadowed_directory(self, entry: Entry) -> list[Entry]:
        """In an object store, `data` can be both an object and the prefix of `data/a.txt`."""
        if entry["type"] == "file" and not self._is_local and not self._is_http:
            with suppress(OSError):  # reading a named object needs no permission to list
                children = list_directory(self._filesystem, entry["name"])
                if any(child["name"].startswith(f"{entry['name']}/") for child in children):
                    return [entry | {"type": "directory"}]
        return []

    def _add_scope(self, directory: str, glob: str) -> None:
        directories = {directory}
        if self._is_local:
            source = create_local_source(directory)
            directories = {str(get_local_path(path)) for path in (source, resolve_source(source))}
        suffix = f"/{glob_translate(glob)}" if glob else "/"
        self._scopes += [re.compile(re.escape(path.rstrip("/")) + suffix) for path in directories]

    def _build_url_prefix(self) -> str:
        """fsspec's paths omit an FTP server's host, and the archive that holds a member."""
        url, *containers = (link for link in split_chain(self._pattern) if "://" in link)
        url, root = url.rstrip("/"), self._root.rstrip("/")
        scheme = "".join(url.partition("://")[:2])
        prefix = url.removesuffix(root) if url.endswith(root) else scheme
        return "::".join([*reversed(containers), prefix])

    def _create_file(self, given_path: str, entry: Entry) -> InputFile:
        path = entry["name"]
        name = redact_url(self._filesystem.unstrip_protocol(path)) if self._is_url else given_path
        name = _escape_undecodable(name)
        if entry["type"] == "other":
            return InputFile(name, path, None)
        if self._is_local:
            source = create_local_source(path)
        else:
            source = _escape_undecodable(redact_url(self._url_prefix + path))
        return InputFile(name, path, self._filesystem, entry["size"] or 0, source)


@dataclass
class InputListing:
    files: list[InputFile] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of files in the directories that were skipped, by suffix."""
    patterns: list[InputPattern] = field(default_factory=list)

    def describe_skipped(self) -> str:
        """Return a message with the most common suffixes in `skipped`."""
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in self.skipped.most_common(8))
        message = f"Skipped files with other suffixes: {counts}."
        if any(suffix in self.skipped for group in DOCUMENT_SUFFIXES.values() for suffix in group):
            message += " `embed` reads HTML, PDF and DOCX with the extra `documents`."
        return message


def find_files(
    patterns: Iterable[str], suffixes: Collection[str], excluded_directory: Path | None = None
) -> InputListing:
    """List the files that match `patterns`, without duplicates.

    A directory contributes its visible files with one of the `suffixes`, recursively. Files under
    the directory `outside` are excluded.
    """
    listing, seen = InputListing(), set()
    excluded = f"{excluded_directory.resolve()}/" if excluded_directory else "\0"
    for pattern in patterns:
        match_count = 0
        for file, is_named in _expand_pattern(pattern, listing.patterns):
            if isinstance(file.filesystem, LocalFileSystem):
                identity = os.path.realpath(file.path)
            else:  # two URLs that differ only in a credential may still be two resources
                identity = f"{file.source} {file.path}"
            if identity.startswith(excluded):
                continue
            if not is_named and file.suffix not in suffixes:
                listing.skipped[file.suffix or "no suffix"] += 1
                continue
            if file.suffix == ".docx" and PurePosixPath(file.name).name.startswith("~$"):
                continue  # Word's lock file for an open document
            match_count += 1
            if identity not in seen:
                seen.add(identity)
                listing.files.append(file)
        if not match_count:
            raise LatechunkError(f"{redact_url(pattern)} contains no {', '.join(suffixes)} file")
    return listing


def find_text_files(paths: Iterable[Path]) -> list[InputFile]:
    """List the files in `paths`, and the plain text and Markdown files under its directories."""
    return find_files(map(str, paths), TEXT_SUFFIXES).files


def _expand_pattern(pattern: str, expanded: list[InputPattern]) -> Iterator[tuple[InputFile, bool]]:
    if pattern == "-":
        yield InputFile("standard input", pattern, None), True
        return
    with _wrap_errors(f"could not list {redact_url(pattern)}", pattern):
        expanded.append(InputPattern(pattern))
        yield from expanded[-1].iter_files()


def _escape_undecodable(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


@contextmanager
def _wrap_errors(context: str, url: str) -> Iterator[None]:
    try:
        yield
    except LatechunkError:
        raise
    except Exception as error:  # each file system and codec has its own exception types
        cause = redact_message(str(error), url) if url else str(error)
        raise LatechunkError(f"{context}: {cause or type(error).__name__}") from error


class _RawStreamAdapter(io.RawIOBase):
    """Adapts any file object for `BufferedReader`, whose `peek` then performs one full read."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
