"""API key authentication, shared by the engine process and the HTTP API."""

import hashlib
import json
import logging
import os
import re
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from latechunk.errors import LatechunkError
from latechunk.utils.logs import log_event

API_KEY_VARIABLE = "LATECHUNK_API_KEY"
KEYS_FILE_VARIABLE = "LATECHUNK_API_KEYS_FILE"
LAUNCHER_KEY_VARIABLE = "LATECHUNK_LAUNCHER_KEY"
"""A random key for the health checks of `serve`, which must outlive any rotation."""

_REFRESH_SECONDS = 0.5
_MAX_FILE_BYTES = 2**22
_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_KEY_PATTERN = re.compile(r"[!-~]{1,4096}")
_MAX_TOKENS_PER_MINUTE = 10**15

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ApiKey:
    """What a key grants. It does not hold the secret."""

    name: str
    tokens_per_minute: int | None = None


_ANONYMOUS = ApiKey("anonymous")


class KeyStore:
    """The valid API keys. With neither `api_key` nor `keys_file`, every caller is `anonymous`.

    Args:
        api_key: A key with the name `default`.
        keys_file: A JSON file of named keys, which is reread when it changes. While it is missing
            or invalid, its last valid content applies.
        launcher_key: A key with the name `launcher`.
        last_valid_content: That attribute of a previous process, in case the file is invalid now.

    Raises:
        LatechunkError: `keys_file` is invalid, and there is no `last_valid_content`.
    """

    def __init__(
        self,
        api_key: str | None = None,
        keys_file: Path | None = None,
        *,
        launcher_key: str | None = None,
        last_valid_content: bytes | None = None,
    ) -> None:
        if api_key and not _KEY_PATTERN.fullmatch(api_key.replace(" ", "_")):
            raise LatechunkError(
                f"{API_KEY_VARIABLE} must be at most 4,096 printable ASCII characters"
            )
        self.is_enabled = bool(api_key or keys_file)
        self.keys_file = keys_file
        self.last_valid_content = last_valid_content
        self.file_error: str | None = None
        self._fixed_keys = {
            _hash_key(key): ApiKey(name)
            for name, key in (("default", api_key), ("launcher", launcher_key))
            if key
        }
        self._file_keys = _parse_keys(last_valid_content) if last_valid_content else {}
        self._last_content = last_valid_content
        self._refreshed_at = 0.0
        self._lock = threading.Lock()
        self.refresh_keys()

    @classmethod
    def from_environment(cls, last_valid_content: bytes | None = None) -> Self:
        keys_file = os.environ.get(KEYS_FILE_VARIABLE)
        return cls(
            read_api_key(),
            Path(keys_file) if keys_file else None,
            launcher_key=os.environ.get(LAUNCHER_KEY_VARIABLE),
            last_valid_content=last_valid_content,
        )

    def authenticate(self, authorization: object) -> str | None:
        """Return the name of the key in the header value `authorization`, or None if invalid."""
        key = self.find_key(authorization)
        return key.name if key else None

    def find_key(self, authorization: object) -> ApiKey | None:
        """Return the key in the header value `authorization`, or None if it is invalid."""
        if not self.is_enabled:
            return _ANONYMOUS
        scheme, _, token = str(authorization).partition(" ")
        if scheme.lower() != "bearer":
            return None
        digest = _hash_key(token)
        is_known = digest in self._file_keys or digest in self._fixed_keys
        # An unknown key always rereads the file, so a new key is valid as soon as it is written.
        if not is_known or time.monotonic() > self._refreshed_at + _REFRESH_SECONDS:
            self.refresh_keys()
        return self._file_keys.get(digest) or self._fixed_keys.get(digest)

    def list_names(self) -> set[str]:
        """Return the names of the valid keys."""
        keys = [*self._fixed_keys.values(), *self._file_keys.values()]
        return {key.name for key in (keys if self.is_enabled else [_ANONYMOUS])}

    def refresh_keys(self) -> None:
        """Reread `keys_file`. Comparing content, unlike timestamps, detects every kind of write."""
        if not self.keys_file:
            return
        with self._lock:
            self._refreshed_at = time.monotonic()
            previous_content, self._last_content = self._last_content, None
            try:
                self._last_content = content = _read_keys_file(self.keys_file)
                if content == previous_content:
                    return
                self._file_keys = _parse_keys(content)
            except (OSError, RecursionError, ValueError) as error:
                self._handle_file_error(f"the API keys file {self.keys_file} is invalid: {error}")
                return
            self.last_valid_content, self.file_error = content, None
            log_event(_logger, logging.INFO, "keys_loaded", key_count=len(self._file_keys))

    def _handle_file_error(self, message: str) -> None:
        if not self.last_valid_content:
            raise LatechunkError(message) from None
        if message != self.file_error:
            log_event(_logger, logging.ERROR, "keys_rejected", reason=message)
        self.file_error = message


def read_api_key() -> str | None:
    """Return the key in the environment, stripped: one from a file often ends with a newline."""
    api_key = os.environ.get(API_KEY_VARIABLE)
    return api_key and api_key.strip()


def _hash_key(key: str) -> bytes:
    """The timing of a lookup by digest reveals nothing about a key."""
    return hashlib.sha256(key.encode(errors="surrogatepass")).digest()


def _read_keys_file(path: Path) -> bytes:
    if not path.is_file():  # opening a FIFO would block
        raise ValueError("it does not exist, or is not a regular file")
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it exceeds the limit of {_MAX_FILE_BYTES:,} bytes")
        return file.read()


def _parse_keys(content: bytes) -> dict[bytes, ApiKey]:
    """Return the keys in `content` by digest. No prefix of a JSON object is valid JSON.

    An error gives an entry's position and none of its text, any of which could be a misplaced key.
    """
    entries = json.loads(content, object_pairs_hook=_create_unique_dict)
    if not isinstance(entries, dict) or not entries:
        raise ValueError('expected at least one entry, as in {"NAME": {"keys": ["KEY"]}}')
    keys: dict[bytes, ApiKey] = {}
    for position, (name, entry) in enumerate(entries.items(), 1):
        if error := _find_entry_error(name, entry):
            raise ValueError(f"in entry {position}, {error}")
        api_key = ApiKey(name, entry.get("tokens_per_minute"))
        for key in entry["keys"]:
            if keys.setdefault(_hash_key(key), api_key) is not api_key:
                raise ValueError(f"entry {position} repeats a key of an earlier entry")
    return keys


def _create_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same name twice")
    return fields


def _find_entry_error(name: str, entry: object) -> str | None:
    if not _NAME_PATTERN.fullmatch(name):
        return f"the name must match {_NAME_PATTERN.pattern}"
    if not isinstance(entry, dict) or entry.keys() - {"tokens_per_minute"} != {"keys"}:
        return "the fields must be keys, and optionally tokens_per_minute"
    if not isinstance(entry["keys"], list) or not all(
        isinstance(key, str) and _KEY_PATTERN.fullmatch(key) for key in entry["keys"]
    ):
        return "keys must be a list of strings of 1 to 4,096 ASCII characters, without spaces"
    limit = entry.get("tokens_per_minute")
    if limit is not None and not (type(limit) is int and 0 < limit <= _MAX_TOKENS_PER_MINUTE):
        return f"tokens_per_minute must be an integer from 1 to {_MAX_TOKENS_PER_MINUTE:,}"
    return None
