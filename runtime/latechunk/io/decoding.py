"""Decode input bytes. A byte-order mark overrides the encoding, and line endings become LF."""

import codecs
import io

import webencodings

from latechunk.errors import LatechunkError

MAX_CHARACTERS = 2**28
"""The maximum length of one document."""

# Invalid bytes decode to a lone surrogate, so that only the record that contains them fails.
_INVALID_BYTE_SENTINEL = "\udfff"
_ERROR_HANDLER = "latechunk-mark"
codecs.register_error(_ERROR_HANDLER, lambda error: (_INVALID_BYTE_SENTINEL, error.end))

_BYTE_ORDER_MARK = "\ufeff"


def validate_encoding(label: str) -> None:
    """Raise `LatechunkError` unless `label` is a WHATWG encoding label."""
    if not webencodings.lookup(label):
        raise LatechunkError(
            f"--encoding {label!r} is unknown: use a WHATWG encoding label, such as cp1252, "
            "shift_jis or utf-16le"
        )


class Decoder:
    """An incremental decoder of `stream`. `encoding` is a WHATWG encoding label."""

    def __init__(self, stream: io.BufferedReader, encoding: str) -> None:
        detected = webencodings.decode(stream.peek(4)[:4], encoding)[1]
        self._text = io.TextIOWrapper(stream, detected.codec_info.name, _ERROR_HANDLER)
        self._encoding: str = detected.name

    def read(self) -> str:
        """Read the whole stream. A result longer than `MAX_CHARACTERS` may be truncated."""
        return self.read_block(MAX_CHARACTERS + 2).removeprefix(_BYTE_ORDER_MARK)

    def read_block(self, size: int) -> str:
        """Read at most `size` characters."""
        return self._text.read(size)

    def read_line(self, size: int = MAX_CHARACTERS + 2) -> str:
        """Read one line of at most `size` characters.

        A byte-order mark is removed from every line, because concatenated files have several.
        """
        return self._text.readline(size).removeprefix(_BYTE_ORDER_MARK)

    def find_encoding_error(self, text: str) -> tuple[int, str] | None:
        """Return the zero-based line and the cause of a NUL or undecodable byte in `text`."""
        reasons = {
            "\0": "contains NUL bytes: it is binary, or it needs --encoding utf-16le",
            _INVALID_BYTE_SENTINEL: f"is not {self._encoding} text. Save it as UTF-8, or give "
            "its --encoding, such as cp1252.",
        }
        for character, reason in reasons.items():
            if (position := text.find(character)) >= 0:
                return text.count("\n", 0, position), reason
        return None
