"""Merge Triton's output, which includes that of the proxies and the engines, into the log."""

import logging
import re

from latechunk.utils.logs import FORMATTED_LINE_PATTERN, BackgroundHandler, log_event
from latechunk_proxy.channel import FATAL_PREFIX, LOG_PREFIX

_PROXY_LINE = re.compile(rf"{LOG_PREFIX}(.*?)(?: \(model (\S+)\))?")
_PROXY_EVENTS = (
    (re.compile(r"; restart \d+ of "), logging.ERROR, "engine_restart"),
    (re.compile(r"^the engine is ready again"), logging.INFO, "engine_ready"),
    (re.compile(""), logging.WARNING, "proxy"),
)

_logger = logging.getLogger(__name__)


def relay_line(line: str, handler: BackgroundHandler, verbose: bool) -> None:
    """Log `line`, but Triton's own only if `verbose`. A fatal error is reported at exit instead."""
    if FORMATTED_LINE_PATTERN.match(line):
        handler.write_line(line)
    elif (match := _PROXY_LINE.fullmatch(line)) and not line.startswith(FATAL_PREFIX):
        _, level, event = next(entry for entry in _PROXY_EVENTS if entry[0].search(match[1]))
        log_event(_logger, level, event, model=match[2], message=match[1])
    elif verbose and line:
        log_event(_logger, logging.INFO, "triton", message=line)
