"""Run the document parsers in a child process, whose CPU time and memory are limited.

A small file can expand to gigabytes, or crash or stall a native parser. That fails only its record.
"""

import atexit
import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple

from latechunk.errors import LatechunkError, require_extra
from latechunk.io.files import InputFile

_LIBRARIES = ("mammoth", "pypdfium2", "selectolax")

_MAX_FILE_BYTES = 2**28
_MAX_MEMORY_BYTES = 2**32
_BASE_CPU_SECONDS, _CPU_SECONDS_PER_BYTE, _MAX_CPU_SECONDS = 20.0, 60 / 2**20, 600.0


class ExtractedText(NamedTuple):
    text: str
    """In a PDF, a form feed separates two pages."""
    scanned_pages: list[int]
    """The numbers of the pages that have an image and no text."""


def find_missing_library() -> str | None:
    """Return a library of the extra `documents` that is not installed."""
    return next((name for name in _LIBRARIES if not find_spec(name)), None)


def extract_text(file: InputFile, format_name: str, encoding: str) -> ExtractedText:
    """Read `file` as html, pdf or docx. `encoding` applies to HTML that declares none."""
    with file.wrap_read_errors(), file.open(document_format=format_name) as (stream, _):
        content = stream.read(_MAX_FILE_BYTES + 1) if file.size <= _MAX_FILE_BYTES else None
    try:
        if content is None or len(content) > _MAX_FILE_BYTES:
            raise LatechunkError(f"it exceeds the limit of {_MAX_FILE_BYTES:,} bytes")
        if library := find_missing_library():
            with require_extra("documents"):
                raise ModuleNotFoundError(name=library)
        return _WORKER.parse_document(content, format_name, encoding)
    except LatechunkError as error:
        raise LatechunkError(
            f"could not read {file.name} as {format_name.upper()}: {error}"
        ) from error


class _WorkerProcess:
    """Starts on first use, and again after a failure. It exits when its standard input closes."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def parse_document(self, content: bytes, format_name: str, encoding: str) -> ExtractedText:
        cpu_seconds = min(
            _BASE_CPU_SECONDS + _CPU_SECONDS_PER_BYTE * len(content), _MAX_CPU_SECONDS
        )
        header = json.dumps([format_name, encoding, len(content), cpu_seconds])
        with self._lock:
            try:
                response = self._send_request(header, content)
            except BaseException:
                self.stop_process()
                raise
            if not response.endswith(b"\n"):
                raise LatechunkError(_describe_exit(self.stop_process(), cpu_seconds))
            fields = json.loads(response)
            if not fields.get("is_reusable"):  # a parser that failed may have leaked memory
                self.stop_process()
        if "error" in fields:
            raise LatechunkError(fields["error"])
        return ExtractedText(fields["text"], fields["scanned_pages"])

    def stop_process(self) -> int | None:
        """Return the exit status, which a process that was already exiting keeps."""
        process, self._process = self._process, None
        if not process:
            return None
        with suppress(BrokenPipeError), process:
            process.kill()
        return process.wait()

    def _send_request(self, header: str, content: bytes) -> bytes:
        if self._process and self._process.poll() is not None:
            self.stop_process()
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", str(_MAX_MEMORY_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a parser's warnings can quote the document
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.writelines([f"{header}\n".encode(), content])
            process.stdin.flush()
        return process.stdout.readline()


def _describe_exit(status: int | None, cpu_seconds: float) -> str:
    if status == -signal.SIGPROF:
        return f"parsing exceeded the limit of {cpu_seconds:.0f} s of CPU time"
    return (
        f"the parser crashed, or exceeded the limit of {_MAX_MEMORY_BYTES:,} bytes of memory "
        f"(exit status {status})"
    )


_WORKER = _WorkerProcess()
atexit.register(_WORKER.stop_process)
