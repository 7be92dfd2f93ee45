"""The order in which a full queue admits the requests that are being retried."""

import time
from collections.abc import Callable
from dataclasses import dataclass

_EXPIRY_SECONDS = 5.0  # above a client's longest backoff
_MAX_ENTRIES = 1024


@dataclass
class _Entry:
    token_count: int
    expires_at: float


class Waitlist:
    """Reserves capacity for retried requests, in order of their tickets. It is not thread-safe.

    A ticket is the time of a request's first rejection, so it is valid on every replica.
    An entry that is not retried expires by `clock`, which returns the monotonic time in seconds.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._entries: dict[int, _Entry] = {}
        self._bypassed_ticket: int | None = None

    def admit(self, ticket: int | None, token_count: int, free_tokens: float) -> bool:
        """Return whether a request of `token_count` tokens enters a queue with `free_tokens`.

        A request without a `ticket` needs only free capacity, since its client may never send one.
        The head of the waitlist is then admitted too, so neither kind can starve the other.
        """
        if self._entries:
            now = self._clock()
            self._entries = {t: e for t, e in self._entries.items() if e.expires_at > now}
        if ticket is None:
            if free_tokens > 0 and self._entries:
                self._bypassed_ticket = min(self._entries)
            return free_tokens > 0
        reserved_tokens = sum(e.token_count for t, e in self._entries.items() if t < ticket)
        if reserved_tokens < free_tokens or ticket == self._bypassed_ticket:
            self._entries.pop(ticket, None)
            if ticket == self._bypassed_ticket:
                self._bypassed_ticket = None
            return True
        self._entries[ticket] = _Entry(token_count, self._clock() + _EXPIRY_SECONDS)
        if len(self._entries) > _MAX_ENTRIES:
            del self._entries[max(self._entries)]
        return False

    def get_position(self, ticket: int) -> int:
        """Return the position of `ticket`, from 1."""
        return 1 + sum(other < ticket for other in self._entries)
