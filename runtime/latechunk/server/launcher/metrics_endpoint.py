"""The metrics port: Triton's page with typed histograms, and the HTTP API's response counts."""

import asyncio
import re
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latechunk.server.http.paths import is_public

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_FETCH_TIMEOUT_SECONDS = 10
_INITIAL_CODES = (200, 400, 401, 429, 500, 503)  # `rate` misses the increase that creates a series
_HISTOGRAM_LINE = re.compile(
    r"(?:# (HELP|TYPE) )?(latechunk_\w+_seconds)_(bucket|sum|count)(?:\{(.*)\})? (.*)"
)
_BOUND_LABEL = re.compile(r'\ble="([^"]+)",')


class MetricsEndpoint:
    """An ASGI application in front of Triton's own metrics port, at `triton_address`."""

    def __init__(self, triton_address: tuple[str, int]) -> None:
        self._triton_address = triton_address
        self._response_counts = Counter(dict.fromkeys(_INITIAL_CODES, 0))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        if scope["path"].rstrip("/") != "/metrics":
            response = PlainTextResponse("Metrics are at /metrics.\n", 404)
        else:
            try:
                page = await asyncio.to_thread(self._render_page)
                response = PlainTextResponse(page, media_type=_CONTENT_TYPE)
            except (HTTPException, OSError):
                response = PlainTextResponse("Triton is starting or has stopped.\n", 503)
        await response(scope, receive, send)

    def count_responses(self, app: ASGIApp) -> ASGIApp:
        """Wrap the API `app`, whose own rejections no engine can count."""

        async def call_app(scope: Scope, receive: Receive, send: Send) -> None:
            async def send_counted(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._response_counts[message["status"]] += 1
                await send(message)

            is_counted = scope["type"] == "http" and not is_public(scope["method"], scope["path"])
            await app(scope, receive, send_counted if is_counted else send)

        return call_app

    def _render_page(self) -> str:
        with closing(HTTPConnection(*self._triton_address, _FETCH_TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/metrics")
            lines = merge_histograms(connection.getresponse().read().decode().splitlines())
        name = "latechunk_http_responses_total"
        lines += [f"# HELP {name} Responses of the HTTP API", f"# TYPE {name} counter"]
        counts = self._response_counts.copy()
        lines += [f'{name}{{code="{code}"}} {count}' for code, count in counts.items()]
        return "\n".join(lines) + "\n"


def merge_histograms(lines: list[str]) -> list[str]:
    """Return the page `lines`, with each histogram's three counter families merged into one."""
    merged_lines: list[str] = []
    descriptions: dict[str, str] = {}
    samples: dict[str, list[tuple[str, str, float, str]]] = {}
    for line in lines:
        if not (match := _HISTOGRAM_LINE.fullmatch(line)):
            merged_lines.append(line)
            continue
        comment, name, suffix, labels, value = match.groups("")
        if comment == "HELP":
            descriptions[name] = value
        elif not comment:
            bound = _BOUND_LABEL.search(labels)
            order = _BOUND_LABEL.sub("", labels), suffix, float(bound[1]) if bound else 0
            samples.setdefault(name, []).append((*order, line))
    for name, description in descriptions.items():
        merged_lines += [f"# HELP {name} {description}", f"# TYPE {name} histogram"]
        merged_lines += [line for *_, line in sorted(samples.get(name, []))]
    return merged_lines
