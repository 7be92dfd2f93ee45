"""Sanitize untrusted text for terminal output."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_BIDI_OVERRIDES = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_BIDI_MARKS = [0x061C, 0x200E, 0x200F]  # common in right-to-left prose, so removed silently

_TRANSLATION: dict[int, str | None] = {
    **dict.fromkeys([*_CONTROLS, *_BIDI_OVERRIDES], "\ufffd"),
    **dict.fromkeys(map(ord, "\t\n\v\f\r\x85\u2028\u2029"), " "),
    **dict.fromkeys(_BIDI_MARKS),
}


def sanitize_line(text: str) -> str:
    """Return `text` as one line, without control or bidirectional formatting characters."""
    return text.translate(_TRANSLATION)


def sanitize_message(text: str) -> str:
    """Sanitize each line of `text`. Continuation lines are indented to prevent log injection."""
    return "\n  ".join(map(sanitize_line, text.split("\n")))
