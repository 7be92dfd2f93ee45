"""Limit each API key's tokens per minute, with a token bucket."""

import threading
import time
from collections.abc import Callable

from latechunk import protocol
from latechunk.errors import RateLimited
from latechunk.server.auth import ApiKey


class RateLimiter:
    """A bucket holds one minute's tokens, and refills continuously by `clock`.

    Any positive balance admits a request, which may leave a debt. No request is therefore too
    large to be admitted, and the long-run rate is still the limit.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._used_tokens: dict[str, tuple[float, float]] = {}  # by key name, with its time
        self._lock = threading.Lock()

    def charge_tokens(self, key: ApiKey, estimated_tokens: int) -> int:
        """Take `estimated_tokens` from the bucket of `key`, and return how many were taken.

        Raises:
            RateLimited: The bucket is empty.
        """
        if not (limit := key.tokens_per_minute):
            return 0
        with self._lock:
            if (debt := self._add_usage(key.name, limit, 0) - limit) >= 0:
                retry_after_seconds = max(60 * debt / limit, 0.001)
                raise RateLimited(
                    f"{protocol.RATE_LIMITED_PREFIX} the key {key.name} has "
                    f"tokens_per_minute={limit:,}. "
                    + protocol.format_retry_after(retry_after_seconds),
                    retry_after_seconds,
                )
            self._add_usage(key.name, limit, estimated_tokens)
        return estimated_tokens

    def settle_tokens(self, key: ApiKey, charged_tokens: int, computed_tokens: int) -> None:
        """Replace the estimate `charged_tokens` with `computed_tokens`, when a request ends."""
        if key.tokens_per_minute and charged_tokens != computed_tokens:
            with self._lock:
                self._add_usage(key.name, key.tokens_per_minute, computed_tokens - charged_tokens)

    def _add_usage(self, name: str, limit: int, token_count: int) -> float:
        now = self._clock()
        used_tokens, updated_at = self._used_tokens.get(name, (0, now))
        used_tokens = max(used_tokens - (now - updated_at) * limit / 60, 0)
        used_tokens = max(used_tokens + token_count, 0)
        self._used_tokens[name] = used_tokens, now
        return used_tokens
