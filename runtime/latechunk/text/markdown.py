"""Find fenced code blocks. The client uses this module, so it imports no third-party package."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# Tildes also underline a reStructuredText title: the first alternative consumes the titles whose
# underline is short enough to be a fence. An unclosed fence runs to the end of the text.
_FENCE = re.compile(
    r"^(?:\w{2,4} *+\n~{3,4} *+$"
    r"|[ \t]*+(?P<fence>`{3,}+(?=[^`\n]*+$)|~{3,4}+(?!~)).*"
    r"(?:\n(?![ \t]*+(?P=fence)[`~]*+[ \t]*+$).*)*+(?P<closing_line>\n.*)?)",
    re.MULTILINE,
)
_MAX_FENCE_LENGTH = 100


class CodeBlock(NamedTuple):
    start: int
    end: int
    open_fence: str
    """The opening fence and a newline if the text ends before the closing fence, or else empty."""


def normalize_newlines(text: str) -> str:
    """Return `text` with LF line endings and no byte order mark. Every offset is preserved."""
    return text.replace("\r\n", " \n").replace("\r", "\n").replace("\ufeff", " ")


def find_code_blocks(text: str, open_fence: str = "") -> Iterator[CodeBlock]:
    """Yield the code blocks of `text`, which starts inside one if `open_fence` is not empty."""
    if not open_fence and "```" not in text and "~~~" not in text:
        return
    offset = len(open_fence)
    for match in _FENCE.finditer(open_fence + normalize_newlines(text)):
        if match["fence"] and match.end() > offset:
            fence = "" if match["closing_line"] else match["fence"][:_MAX_FENCE_LENGTH] + "\n"
            yield CodeBlock(max(match.start() - offset, 0), match.end() - offset, fence)
