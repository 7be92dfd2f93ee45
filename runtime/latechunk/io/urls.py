"""Remove credentials from URLs, and keep distinct resources distinct."""

import hashlib
import re

_URL = re.compile(r"(?P<scheme>[\w+.-]+://)(?P<rest>.*)", re.DOTALL)
_URL_IN_TEXT = re.compile(r"[\w+.-]{1,32}://\S*[^\s'\",)]")
_CHAIN_SEPARATOR = re.compile(r"::(?=[\w+.-]+://)")
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d*)?")
_CONTAINER_SCHEMES = ("abfs://", "abfss://", "az://", "wasb://", "wasbs://")  # container@account

# These authorize a request and select nothing, so a URL that is signed again keeps its name.
_CREDENTIAL_PARAMETER = re.compile(
    r"x-amz-.*|x-goog-.*|awsaccesskeyid|googleaccessid|key-pair-id|(access|auth|private)[_-]?token"
    r"|api[_-]?key|(client[_-]?)?secret|pass(word|wd)?|pwd|sig(nature)?"
)
_SIGNED_PARAMETER = re.compile(r"expires|policy|s[eprtv]|s[ir]p?|spr|srt|ss|sdd|sk\w{1,3}")
_PUBLIC_PARAMETER = re.compile(
    r"(doc|document|file|page|old|version)?[_-]?id|doc|file|filename|format|lang|name|p|page|path"
    r"|ref|rev|title|v|version"
)
_STATIC_FILE = re.compile(r"\.(txt|text|md|markdown|rst|jsonl?|ndjson|[ct]sv|parquet|gz|bz2|xz)$")


def split_chain(url: str) -> list[str]:
    """Split an fsspec chain such as `zip://a.txt::s3://bucket/a.zip` into its URLs."""
    return _CHAIN_SEPARATOR.split(url)


def redact_url(url: str) -> str:
    """Return `url` without user information, fragment or signature.

    Any other query value could be a credential too. It is replaced by its hash, unless the
    parameter is a common selector such as `id`. A local path is returned unchanged.
    """
    return "::".join(map(_redact_single_url, split_chain(url)))


def redact_message(message: str, url: str) -> str:
    """Redact `url`, and every other URL, in a library's error `message`."""
    fragments = (
        _URL_IN_TEXT.sub(lambda m: redact_url(m[0]), fragment) for fragment in message.split(url)
    )
    return redact_url(url).join(fragments)


def _redact_single_url(url: str) -> str:
    if not (match := _URL.fullmatch(url)):
        return url
    scheme, rest = match["scheme"], match["rest"]
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    host = authority.rpartition("@")[2]
    if "@" in rest[len(authority) :] and not _HOST_AND_PORT.fullmatch(host):
        rest = rest.rpartition("@")[2]  # the password holds an unescaped delimiter
    elif scheme not in _CONTAINER_SCHEMES or ":" in authority:
        rest = rest[len(authority) - len(host) :]
    if scheme.lower() in ("http://", "https://"):
        path, _, query = rest.partition("#")[0].partition("?")
    else:  # in an object's key, `?` is an ordinary character
        path, query = rest.split("?", 1) if re.search(r"\?[^/]*=", rest) else (rest, "")
    query = _redact_query(query, is_static_file=bool(_STATIC_FILE.search(path.lower())))
    return f"{scheme}{path}?{query}" if query else scheme + path


def _redact_query(query: str, is_static_file: bool) -> str:
    parameters = [parameter.partition("=") for parameter in query.split("&") if parameter]
    is_signed = any(name.lower() in ("sig", "signature") for name, _, _ in parameters)
    redacted = []
    for name, equals, value in parameters:
        lowercase_name = name.lower()
        if (
            _CREDENTIAL_PARAMETER.fullmatch(lowercase_name)
            or (is_signed and _SIGNED_PARAMETER.fullmatch(lowercase_name))
            # Without a file name in the path, a token may be all that selects the resource.
            or (is_static_file and lowercase_name in ("auth", "jwt", "key", "token"))
        ):
            continue
        if not value:  # the name itself may be a token, with or without base64 padding
            redacted.append(_hash_value(name + equals))
        elif _PUBLIC_PARAMETER.fullmatch(lowercase_name):
            redacted.append(f"{name}={value}")
        else:
            redacted.append(f"{name}={_hash_value(value)}")
    return "&".join(redacted)


def _hash_value(value: str) -> str:
    return "~" + hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()[:16]
