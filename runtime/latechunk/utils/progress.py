"""Report progress on stderr: a bar on a terminal, and periodic lines in a file or a pipe."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tqdm import tqdm

from latechunk.utils.terminal import sanitize_line

FIRST_LINE_SECONDS = 5.0
LINE_INTERVAL_SECONDS = 30.0


def track_progress[T](
    items: Iterable[T] | None, description: str, *, enabled: bool = True, **options: Any
) -> "tqdm[T]":
    """Iterate over `items`, reporting progress under `description` if `enabled`.

    Without `items`, the caller calls `update` and `close`. `options` are tqdm's.
    """
    progress_type = _LineProgress if enabled and not sys.stderr.isatty() else tqdm
    progress: tqdm[Any] = progress_type(
        items, sanitize_line(description), disable=not enabled, **options
    )
    return progress


@contextmanager
def open_tqdm_class() -> Iterator[Any]:
    """Yield a library's `tqdm_class` argument: None on a terminal, otherwise one that prints lines.

    The instances are closed on exit, because huggingface_hub leaves some open.
    """
    with ExitStack() as stack:

        def create_progress(**options: Any) -> Any:
            return stack.enter_context(_LineProgress(**options))

        yield None if sys.stderr.isatty() else create_progress


class _LineProgress(tqdm):  # type: ignore[type-arg]  # generic only in the type stubs
    """Prints from a timer thread, because one step, such as a long window, can take minutes."""

    next_line_time = 0.0
    """Shared by all instances, so that a long series of short phases also prints lines."""

    def __init__(self, items: Any = None, desc: str = "", **options: Any) -> None:
        self._closed, self._has_printed = threading.Event(), False
        _LineProgress.next_line_time = self.next_line_time or time.monotonic() + FIRST_LINE_SECONDS
        # `gui` turns off tqdm's own output.
        options.update(gui=True, mininterval=0, miniters=1, smoothing=0)
        super().__init__(items, desc, **options)
        threading.Thread(target=self._print_periodically, daemon=True).start()

    def display(self, *_: object, **__: object) -> None:
        """Draw no bar."""

    def clear(self, *_: object, **__: object) -> None:
        """There is no bar for `tqdm.write` to erase."""

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        if self._has_printed:
            self._print_line()
        super().close()

    def _print_periodically(self) -> None:
        while not self._closed.wait(self.next_line_time - time.monotonic()):
            if (now := time.monotonic()) >= self.next_line_time:
                _LineProgress.next_line_time = now + LINE_INTERVAL_SECONDS
                self._print_line()

    def _print_line(self) -> None:
        self._has_printed = True
        fields = self.format_dict
        default_format = "{l_bar}{r_bar}" if self.total else ""
        fields["bar_format"] = (fields["bar_format"] or default_format).replace("{bar}", "")
        fields["ncols"] = None
        line = self.format_meter(**fields).replace("|", " ")
        with suppress(BrokenPipeError):  # a closed log must not fail the job
            sys.stderr.write(" ".join(line.split()) + "\n")
