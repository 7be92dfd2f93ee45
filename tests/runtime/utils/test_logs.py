import json
import logging
import os
import sys

import pytest

from latechunk.utils import logs
from latechunk.utils.logs import FORMATTED_LINE_PATTERN, BackgroundHandler, Event, LineFormatter

HOSTILE_VALUE = 'a b="c"\n\x1b[2J\x7f\u202e\ud800'


def create_record(message, exc_info=None):
    return logging.LogRecord("library", logging.INFO, "", 0, message, None, exc_info)


@pytest.mark.parametrize("log_format", logs.LOG_FORMATS)
def test_event_is_one_printable_line(log_format):
    fields = {"value": HOSTILE_VALUE, "count": 2, "absent": None}
    line = LineFormatter(log_format).format(create_record(Event("request", fields)))
    assert line.isascii() and line.isprintable() and FORMATTED_LINE_PATTERN.match(line)
    if log_format == "json":
        assert list(json.loads(line).values())[1:] == ["INFO", "request", HOSTILE_VALUE, 2]
    else:
        assert line.endswith(f"Z INFO request value={json.dumps(HOSTILE_VALUE)} count=2")


@pytest.mark.parametrize("log_format", logs.LOG_FORMATS)
def test_batch_has_the_lines_of_its_events(log_format):
    formatter, names = LineFormatter(log_format), ("id", "count", "time_ms")
    rows = [(1.25, ("a%s", 2, 0.125)), (86_400.5, (None, 3, None))]
    records = [
        create_record(Event("request", dict(zip(names, row, strict=True)))) for _, row in rows
    ]
    for record, (unix_time, _) in zip(records, rows, strict=True):
        record.created = unix_time
    lines = formatter.format(create_record(logs.EventBatch("request", names, rows))).split("\n")
    assert lines == list(map(formatter.format, records))
    assert "1970-01-02T00:00:00.500Z" in lines[1]


def test_exception_is_logged_without_its_message():
    try:
        raise ValueError("confidential")
    except ValueError:
        line = LineFormatter("text").format(create_record("failed", sys.exc_info()))
    assert "error=ValueError" in line and "test_logs.py:" in line
    assert "confidential" not in line


def test_blocked_reader_drops_and_counts_lines_instead_of_blocking(monkeypatch):
    monkeypatch.setattr(logs, "_MAX_BUFFERED_LINES", 100)
    read_descriptor, write_descriptor = os.pipe()
    handler, line_count = BackgroundHandler("json", write_descriptor), 1000
    for _ in range(line_count):  # far more than a pipe holds
        handler.handle(create_record("x" * 2000))
    with os.fdopen(read_descriptor) as lines, os.fdopen(write_descriptor, "w"):
        events = []
        while sum(event.get("line_count", 1) for event in events) < line_count:
            events.append(json.loads(lines.readline()))
    assert sum(event.get("line_count", 1) for event in events) == line_count
    assert "log_lines_dropped" in {event["event"] for event in events}
