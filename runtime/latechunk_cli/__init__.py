"""The command line. Each command imports its implementation only when it runs."""

import io
import os
import re
import select
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial

from latechunk.errors import LatechunkError
from latechunk.utils.logs import configure_logging, read_log_settings
from latechunk.utils.terminal import sanitize_message
from latechunk_cli.commands.engine import run_engine


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv[1:]`) and return its exit status.

    A usage error raises `SystemExit(2)`.
    """
    try:
        run_command = _resolve_command(list(sys.argv[1:] if arguments is None else arguments))
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover a document
            sys.stdout.reconfigure(errors="backslashreplace")
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
        log_handler = configure_logging(*read_log_settings("warning"), "latechunk")
        try:
            exit_status = run_command() or 0
        finally:
            log_handler.flush()
        print(end="", flush=True)  # a closed pipe must raise here, not at interpreter exit
        return exit_status
    except LatechunkError as error:
        print(f"latechunk: {sanitize_message(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("latechunk: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        if not _redirect_closed_outputs():
            raise
        return 128 + signal.SIGPIPE


def _resolve_command(arguments: list[str]) -> Callable[[], int | None]:
    # The proxy's command skips the import of cyclopts, which would delay every engine restart.
    match arguments:
        case ["engine", flag] if descriptor := re.fullmatch(r"--socket-fd=([0-9]{1,9})", flag):
            return partial(run_engine, socket_fd=int(descriptor[1]))
    from latechunk_cli.app import parse_command

    return parse_command(arguments)


def _redirect_closed_outputs() -> bool:
    """Point stdout and stderr at /dev/null if their reader has exited. Return whether one has."""
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, select.POLLERR | select.POLLHUP)
    closed_outputs = poller.poll(0)
    for descriptor, _ in closed_outputs:
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return bool(closed_outputs)
