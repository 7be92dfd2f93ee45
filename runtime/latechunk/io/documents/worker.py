"""The child process of `extractor`. It answers a JSON line and a file with a JSON line."""

import json
import resource
import signal
import sys
from contextlib import suppress

from latechunk.errors import LatechunkError
from latechunk.io.decoding import MAX_CHARACTERS


def parse_document(content: bytes, format_name: str, encoding: str) -> dict[str, object]:
    """Return the response for the file `content`."""
    from latechunk.io.documents import markup, pdf  # here, an import error becomes a response

    scanned_pages: list[int] = []
    if format_name == "pdf":
        text, scanned_pages = pdf.read_pdf(content)
    elif format_name == "docx":
        text = markup.read_docx(content)
    else:
        text = markup.read_html(content, encoding)
    if not text.strip():
        advice = "" if format_name == "html" else ". If it is a scan, run OCR on it first."
        raise LatechunkError(f"it has no text{advice}")
    if len(text) > MAX_CHARACTERS:
        raise LatechunkError(f"it exceeds the limit of {MAX_CHARACTERS:,} characters")
    return {"text": text, "scanned_pages": scanned_pages, "is_reusable": True}


def serve_requests(max_memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # a lower limit is already set, or this is macOS
        resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which terminates, even in native code
    while header := sys.stdin.buffer.readline():
        format_name, encoding, byte_count, cpu_seconds = json.loads(header)
        content = sys.stdin.buffer.read(byte_count)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            response = parse_document(content, format_name, encoding)
        except LatechunkError as error:
            response = {"error": str(error), "is_reusable": True}
        except MemoryError:
            response = {
                "error": f"parsing exceeded the limit of {max_memory_bytes:,} bytes of memory"
            }
        except Exception as error:  # each parser has its own exception types
            response = {"error": f"{error!s:.300}" or type(error).__name__}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    serve_requests(int(sys.argv[1]))
