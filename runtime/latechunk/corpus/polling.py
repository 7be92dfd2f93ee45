"""Read a blocking iterator on a thread, so that a job keeps working while a pipe is idle."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_QUEUE_ITEMS = 16
_END = object()


def poll_items[T](items: Iterator[T], timeout: float) -> Iterator[T | None]:
    """Yield `items`, and None whenever none has arrived within `timeout` seconds."""
    results: queue.Queue[tuple[Any, Exception | None]] = queue.Queue(_QUEUE_ITEMS)
    is_cancelled = threading.Event()

    def read_items() -> None:
        failure = None
        try:
            for item in items:
                if is_cancelled.is_set():
                    return
                results.put((item, None))
        except Exception as error:
            failure = error
        if not is_cancelled.is_set():
            results.put((_END, failure))

    threading.Thread(target=read_items, name="latechunk-reader", daemon=True).start()
    try:
        while True:
            try:
                item, error = results.get(timeout=timeout)
            except queue.Empty:
                item, error = None, None
            if error:
                raise error
            if item is _END:
                return
            yield item
    finally:
        is_cancelled.set()
        with suppress(queue.Empty):
            results.get_nowait()  # unblocks the thread
