"""The time source and timer of the client. Tests inject a fake."""

import threading
import time
from collections.abc import Callable


class Clock:
    def get_time(self) -> float:
        """Return the monotonic time in seconds."""
        return time.monotonic()

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        """Run `callback` on a daemon thread after `delay` seconds."""
        timer = threading.Timer(delay, callback)
        timer.daemon = True
        timer.start()


SYSTEM_CLOCK = Clock()
