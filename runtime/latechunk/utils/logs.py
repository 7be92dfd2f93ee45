"""Structured logging: events with fields, formatted as text or JSON and written to stderr."""

import json
import logging
import os
import re
import select
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from types import NoneType

from latechunk.errors import LatechunkError

LOG_FORMAT_VARIABLE = "LATECHUNK_LOG_FORMAT"
LOG_LEVEL_VARIABLE = "LATECHUNK_LOG_LEVEL"
LOG_FORMATS = ("text", "json")
LOG_LEVELS = ("debug", "info", "warning", "error")

FORMATTED_LINE_PATTERN = re.compile(r'(?:\{"time":")?\d{4}-\d\d-\d\dT[\d:.]{12}Z[ "]')
"""Matches the start of a line that `LineFormatter` wrote."""

_MAX_BUFFERED_LINES = 20_000
_WRITE_INTERVAL_SECONDS = 0.05
_FLUSH_TIMEOUT_SECONDS = 1
_is_bare_value = re.compile(r"[!#-<>-\[\]-~]+").fullmatch  # no space, quote, = or backslash
_encode_json = json.JSONEncoder(separators=(",", ":"), default=str).encode


class Event:
    """A log message with `fields`, which any handler can print."""

    __slots__ = ("fields", "name")

    def __init__(self, name: str, fields: Mapping[str, object]) -> None:
        self.name, self.fields = name, fields

    def __str__(self) -> str:
        """Return one line of printable ASCII, in logfmt. A field that is None is omitted."""
        parts = [self.name]
        for name, value in self.fields.items():
            if isinstance(value, str) and not _is_bare_value(value):
                value = _encode_json(value)
            if value is not None:
                parts.append(f"{name}={value}")
        return " ".join(parts)


@dataclass(frozen=True)
class EventBatch:
    """A log message with many events `name`, which is cheaper than a record for each.

    Each of `rows` has a Unix time, and the values of `field_names`. A string is not escaped, so it
    must be printable ASCII without a space, a quote or a backslash.
    """

    name: str
    field_names: tuple[str, ...]
    rows: Sequence[tuple[float, tuple[str | float | None, ...]]]

    def __str__(self) -> str:
        fields = (dict(zip(self.field_names, values, strict=True)) for _, values in self.rows)
        return "\n".join(str(Event(self.name, item)) for item in fields)


def log_event(
    logger: logging.Logger, level: int, name: str, /, **fields: str | float | None
) -> None:
    """Log the event `name`. `fields` must hold no document text and no API key."""
    if logger.isEnabledFor(level):  # `logger.log` would also search the stack for its caller
        event = Event(name, fields)
        logger.handle(logging.LogRecord(logger.name, level, "", 0, event, None, None))


class LineFormatter(logging.Formatter):
    """Formats any record as one line of ASCII for each event, in `log_format`."""

    def __init__(self, log_format: str) -> None:
        self._is_json = log_format == "json"

    def format(self, record: logging.LogRecord) -> str:
        if isinstance(batch := record.msg, EventBatch):
            create_template = partial(
                _create_template, self._is_json, record.levelname, batch.name, batch.field_names
            )
            return "\n".join(
                create_template(*map(type, values)) % (_format_time(unix_time), *values)
                for unix_time, values in batch.rows
            )
        event = record.msg if isinstance(record.msg, Event) else _convert_record(record)
        timestamp = _format_time(record.created)
        if not self._is_json:
            return f"{timestamp} {record.levelname} {event}"
        fields = {name: value for name, value in event.fields.items() if value is not None}
        return _encode_json(
            {"time": timestamp, "level": record.levelname, "event": event.name, **fields}
        )


class BackgroundHandler(logging.Handler):
    """Formats and writes records on its own thread, so that a slow reader delays no request.

    Past `_MAX_BUFFERED_LINES`, lines are dropped, and their count is logged.
    """

    def __init__(self, log_format: str, descriptor: int = 2) -> None:
        super().__init__()
        self.setFormatter(LineFormatter(log_format))
        self._descriptor = descriptor
        self._buffer: deque[logging.LogRecord | str | threading.Event] = deque()
        self._dropped_count = 0
        self._has_items = threading.Event()
        self._thread: threading.Thread | None = None

    def emit(self, record: logging.LogRecord | str) -> None:
        items: Sequence[logging.LogRecord | str] = [record]
        if isinstance(record, logging.LogRecord) and isinstance(record.msg, EventBatch):
            items = self.format(record).split("\n")
        if len(self._buffer) >= _MAX_BUFFERED_LINES:
            self._dropped_count += len(items)
            return
        self._buffer.extend(items)
        if not self._has_items.is_set():
            self._has_items.set()
        if not self._thread:
            self._thread = threading.Thread(
                target=self._write_forever, name="latechunk-log", daemon=True
            )
            self._thread.start()

    def write_line(self, line: str) -> None:
        """Queue a `line` that another process has formatted."""
        self.acquire()
        try:
            self.emit(line)
        finally:
            self.release()

    def flush(self) -> None:
        """Wait until the queued lines are written, for at most `_FLUSH_TIMEOUT_SECONDS`."""
        if self._thread:
            self._buffer.append(is_written := threading.Event())
            self._has_items.set()
            is_written.wait(_FLUSH_TIMEOUT_SECONDS)

    def _write_forever(self) -> None:
        while self._has_items.wait():
            self._has_items.clear()
            items = [self._buffer.popleft() for _ in range(len(self._buffer))]
            if dropped_count := self._dropped_count:
                self._dropped_count -= dropped_count
                event = Event("log_lines_dropped", {"line_count": dropped_count})
                items.append(logging.LogRecord("", logging.WARNING, "", 0, event, None, None))
            with suppress(OSError):
                self._write_lines(
                    item if isinstance(item, str) else self._format_safely(item)
                    for item in items
                    if not isinstance(item, threading.Event)
                )
            for item in items:
                if isinstance(item, threading.Event):
                    item.set()
            time.sleep(_WRITE_INTERVAL_SECONDS)

    def _format_safely(self, record: logging.LogRecord) -> str:
        try:
            return self.format(record)
        except Exception:  # a library's arguments do not match its format string
            record.args = None
            return self.format(record)

    def _write_lines(self, lines: Iterable[str]) -> None:
        """Engines share one pipe, on which only a write of up to `PIPE_BUF` bytes is atomic."""
        block = b""
        for line in lines:
            encoded_line = line.encode(errors="replace") + b"\n"
            if len(block) + len(encoded_line) > select.PIPE_BUF:
                self._write_block(block)
                block = b""
            block += encoded_line
        self._write_block(block)

    def _write_block(self, block: bytes) -> None:
        while block:
            block = block[os.write(self._descriptor, block) :]


def read_log_settings(default_level: str) -> tuple[str, str]:
    """Return the log format and level in the environment, or else text and `default_level`."""
    return (
        _read_choice(LOG_FORMAT_VARIABLE, LOG_FORMATS, "text"),
        _read_choice(LOG_LEVEL_VARIABLE, LOG_LEVELS, default_level),
    )


def configure_logging(
    log_format: str, level: str, logger_name: str | None = None
) -> BackgroundHandler:
    """Write latechunk's events from `level` to stderr, replacing an earlier configuration.

    The handler is on the logger `logger_name`. The default, the root, adds libraries' warnings.
    """
    for logger in (logging.getLogger(), logging.getLogger("latechunk")):
        logger.handlers = [h for h in logger.handlers if not isinstance(h, BackgroundHandler)]
    handler = BackgroundHandler(log_format)
    logging.getLogger(logger_name).addHandler(handler)
    logging.getLogger("latechunk").setLevel(level.upper())
    return handler


def _read_choice(variable: str, choices: tuple[str, ...], default: str) -> str:
    value = os.environ.get(variable) or default
    if value.lower() not in choices:
        raise LatechunkError(f"{variable}={value!r} must be one of {', '.join(choices)}")
    return value.lower()


def _convert_record(record: logging.LogRecord) -> Event:
    """An exception's message can quote a request, so only its type and its frames are kept."""
    fields = {"logger": record.name, "message": record.getMessage().strip()}
    if record.exc_info and record.exc_info[0]:
        fields["error"] = record.exc_info[0].__name__
        frames = traceback.extract_tb(record.exc_info[2], -10)
        fields["traceback"] = " > ".join(f"{f.filename}:{f.lineno}" for f in frames)
    return Event("message", fields)


@cache
def _create_template(
    is_json: bool, level: str, name: str, field_names: tuple[str, ...], *value_types: type
) -> str:
    """Return the format string of a line, for its time and then values of `value_types`."""
    template = (
        f'{{"time":"%s","level":"{level}","event":"{name}"' if is_json else f"%s {level} {name}"
    )
    for field_name, value_type in zip(field_names, value_types, strict=True):
        if value_type is NoneType:
            template += "%.0s"
            continue
        value = "%.3f" if value_type is float else '"%s"' if is_json and value_type is str else "%s"
        template += f',"{field_name}":{value}' if is_json else f" {field_name}={value}"
    return template + "}" * is_json


def _format_time(unix_time: float) -> str:
    seconds, milliseconds = divmod(int(unix_time * 1000), 1000)
    return f"{_format_second(seconds)}.{milliseconds:03d}Z"


@lru_cache(1)
def _format_second(unix_seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(unix_seconds))
