"""A Triton process: its command line, its log and its shutdown."""

import os
import re
import resource
import secrets
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from latechunk.errors import LatechunkError
from latechunk.protocol import FORWARDED_HEADERS
from latechunk.server.launcher.triton_binary import TritonBinary
from latechunk.utils.logs import FORMATTED_LINE_PATTERN
from latechunk.utils.processes import kill_process_group
from latechunk_proxy.channel import FATAL_PREFIX

_LOCKED_APIS = "shared-memory,model-repository,trace,logging"
# Triton takes the header that unlocks them only on its command line, which every user can read. So
# each is one that no request can carry: gRPC rejects metadata above 16 KiB, and the name of an HTTP
# header ends at its first colon.
_GRPC_UNLOCK_HEADER = "locked=" + "0" * 17 * 1024
_HTTP_UNLOCK_HEADER = "locked:permanently=0"
_LOAD_ERROR = re.compile(r"failed to load '[\w.-]+' version \d+: (?:[\w ]+: )*(.*?)(?:\\n|\"?$)")


class TritonProcess:
    """Runs `binary` with additional `arguments` and `environment`, and passes lines to `log`."""

    def __init__(
        self,
        binary: TritonBinary,
        arguments: Sequence[str],
        environment: Mapping[str, str],
        log: Callable[[str], None] | None,
    ) -> None:
        self._shm_prefix = f"latechunk_{secrets.token_hex(8)}_"
        command = [
            *binary.command,
            *arguments,
            "--disable-auto-complete-config",
            "--exit-timeout-secs=86400",  # `stop` sets the real limit, when the backlog is known
            f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}",
            *(
                f"--{protocol}-header-forward-pattern=(?i)^({'|'.join(FORWARDED_HEADERS)})$"
                for protocol in ("grpc", "http")
            ),
            f"--http-restricted-api={_LOCKED_APIS}:{_HTTP_UNLOCK_HEADER}",
            f"--grpc-restricted-protocol={_LOCKED_APIS}:{_GRPC_UNLOCK_HEADER}",
        ]
        self._process = subprocess.Popen(
            command,
            env={**os.environ, **binary.environment, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which then drains
        )
        # Triton has no connection limit, and a soft limit of 1,024 descriptors is common.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError):
            resource.prlimit(self._process.pid, resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._sweeper = _start_sweeper(self._process.pid, self._shm_prefix)
        self._last_lines: deque[str] = deque(maxlen=200)
        self._fatal_error = ""
        self._log_reader = threading.Thread(target=self._read_log, args=[log], daemon=True)
        self._log_reader.start()

    def list_processes(self) -> list[psutil.Process]:
        """Return Triton, its Python backend's stub, the engine, and the engine's children."""
        triton = psutil.Process(self._process.pid)
        return [triton, *triton.children(recursive=True)]

    def check_running(self) -> None:
        """Raise `LatechunkError` with the logged cause if Triton has exited."""
        if self._process.poll() is None:
            return
        self._log_reader.join(timeout=2)
        status = self._process.returncode
        raise LatechunkError(f"Triton stopped with status {status}: {self.describe_failure()}")

    def has_backend(self) -> bool:
        """Return whether a process of the Python backend is running."""
        return any(map(is_alive, psutil.Process(self._process.pid).children()))

    def describe_failure(self) -> str:
        """Return the cause that Triton's log names, or else its last lines."""
        lines = list(self._last_lines)
        load_errors = (match[1] for line in lines if (match := _LOAD_ERROR.search(line)))
        return self._fatal_error or next(load_errors, "\n".join(lines[-10:]))

    def stop(self, timeout: float) -> None:
        """Stop Triton. It rejects new requests, and is killed after draining for `timeout` s."""
        try:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        finally:
            kill_process_group(self._process)
            for path in Path("/dev/shm").glob(f"{self._shm_prefix}*"):
                path.unlink(missing_ok=True)
            with self._sweeper:
                self._sweeper.kill()
            self._log_reader.join(timeout=2)

    def _read_log(self, log: Callable[[str], None] | None) -> None:
        with self._process.stdout as lines:  # type: ignore[union-attr]
            for line in lines:
                if not FORMATTED_LINE_PATTERN.match(line):  # access lines would evict the cause
                    self._last_lines.append(line.rstrip())
                if line.startswith(FATAL_PREFIX):
                    self._fatal_error = line.removeprefix(FATAL_PREFIX).rstrip()
                if log:
                    log(line.rstrip())


def is_alive(process: psutil.Process) -> bool:
    """Return whether `process` exists and is not a zombie."""
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _start_sweeper(process_group_id: int, shm_prefix: str) -> subprocess.Popen[bytes]:
    """Start a shell that kills Triton's process group when this process dies and closes its pipe.

    A parent-death signal would miss the model's process. It also needs a fork, which crashes while
    other threads are in gRPC.
    """
    script = 'read _; kill -s KILL -- "-$0"; command -p rm -f "/dev/shm/$1"*'
    return subprocess.Popen(
        ["/bin/sh", "-c", script, str(process_group_id), shm_prefix],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
