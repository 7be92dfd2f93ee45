"""JSON over HTTP to one origin, with an API key that no message or report may contain."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson
import urllib3

from latechunk.errors import LatechunkError, Overloaded
from latechunk_bench.performance.config import URL_KEY_VARIABLE
from latechunk_bench.performance.load_generator import MAX_IN_FLIGHT

_GET_TIMEOUT = urllib3.Timeout(connect=10, read=30)
_POST_TIMEOUT = urllib3.Timeout(connect=10, read=600)


class HttpError(LatechunkError):
    """The endpoint responded, but not with status 200 and JSON."""


class InputRejected(HttpError):
    """The endpoint rejected the request's content."""


_ERROR_TYPES: dict[int, type[LatechunkError]] = {
    **dict.fromkeys((400, 413, 422), InputRejected),
    **dict.fromkeys((429, 503), Overloaded),
}


class JsonResponse(NamedTuple):
    body: Any
    headers: Mapping[str, str]


class Connection:
    """A thread-safe connection pool for the origin of `url`.

    It follows no redirect and uses no proxy, so the API key reaches no other host. It does not
    retry, which would hide rejected requests.
    """

    def __init__(self, url: str) -> None:
        self._url = _parse_url(url)
        self.path = (self._url.path or "").rstrip("/")
        self._headers = {"Content-Type": "application/json"}
        if api_key := os.environ.get(URL_KEY_VARIABLE, "").strip():
            if not (api_key.isascii() and api_key.isprintable()):
                raise LatechunkError(f"{URL_KEY_VARIABLE} must be one line of printable ASCII")
            self._headers["Authorization"] = f"Bearer {api_key}"
        # Some gateways take a token in the query string.
        self._secrets = [secret for secret in (self._url.query, api_key) if secret]
        self._pool = urllib3.connection_from_url(self._url.url, maxsize=MAX_IN_FLIGHT)

    def format_url(self, path: str) -> str:
        """Return the URL of `path` for display, without the query string."""
        return self.redact_text(f"{self._url.scheme}://{self._url.netloc}{path}")

    def redact_text(self, text: str) -> str:
        """Return `text` without the API key and the query string, plain or escaped for JSON."""
        for secret in self._secrets:
            text = re.sub(r"\\?".join(map(re.escape, secret)), "[redacted]", text)
        return text

    def send_request(self, path: str, body: object = None) -> JsonResponse:
        """POST `body` to `path`, or GET `path` if `body` is None.

        Raises:
            Overloaded: The status is 429 or 503.
            HttpError: The status is another one than 200, or the body is not JSON.
            LatechunkError: The endpoint is unreachable.
        """
        try:
            response = self._pool.urlopen(
                "GET" if body is None else "POST",
                self._url._replace(path=path).request_uri,
                None if body is None else orjson.dumps(body),
                self._headers,
                retries=False,
                redirect=False,
                timeout=_GET_TIMEOUT if body is None else _POST_TIMEOUT,
            )
        except urllib3.exceptions.HTTPError as error:
            cause = self.redact_text(str(error.__cause__ or error))
            raise LatechunkError(f"cannot reach {self.format_url(path)}: {cause}") from None
        if response.status != 200:
            raise _ERROR_TYPES.get(response.status, HttpError)(
                f"{self.format_url(path)} returned HTTP {response.status}: "
                + self._format_failure(response)
            )
        try:
            return JsonResponse(orjson.loads(response.data), response.headers)
        except orjson.JSONDecodeError:
            raise HttpError(f"{self.format_url(path)} did not return JSON") from None

    def close(self) -> None:
        self._pool.close()

    def _format_failure(self, response: urllib3.BaseHTTPResponse) -> str:
        if response.status in (401, 403):  # the body can quote a part of the key
            return f"set {URL_KEY_VARIABLE} to a valid API key"
        if response.get_redirect_location():
            return "redirects are not followed, so --url must be the final URL"
        return self.redact_text(response.data.decode(errors="replace"))[:300]


def _parse_url(url: str) -> urllib3.util.Url:
    """Parse `url`. An error does not quote it, because it may contain credentials."""
    try:
        parsed = urllib3.util.parse_url(url)
    except urllib3.exceptions.LocationParseError:
        parsed = urllib3.util.Url()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise LatechunkError("--url must have the form http[s]://HOST[:PORT][/PATH]")
    if parsed.auth:
        raise LatechunkError(f"--url must not contain credentials: set {URL_KEY_VARIABLE} instead")
    return parsed
