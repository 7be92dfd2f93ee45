"""Complete futures that the caller may have cancelled."""

from collections.abc import Callable
from concurrent.futures import Future


def complete_future[T](future: Future[T], compute: Callable[[], T]) -> None:
    """Set `future` to the result or exception of `compute()`, unless it is cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(compute())
        except Exception as error:
            future.set_exception(error)


def fail_future[T](future: Future[T], error: BaseException) -> None:
    """Set the exception of `future` to `error`, unless it is cancelled."""
    if future.set_running_or_notify_cancel():
        future.set_exception(error)
