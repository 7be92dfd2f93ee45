"""Terminate a child process together with its descendants."""

import os
import signal
import subprocess
from contextlib import suppress
from typing import Any


def kill_process_group(process: subprocess.Popen[Any]) -> None:
    """Kill the process group of `process`, which must lead its own, and wait for `process`."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
