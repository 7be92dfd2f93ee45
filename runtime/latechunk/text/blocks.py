"""Group lines into blocks: headings, table rows, code, and prose with its line wraps.

The input is Markdown, reStructuredText or plain text, undeclared. A CommonMark parser does not
fit: it parses indented prose as code, and joins the lines of a log or an address into a paragraph.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from latechunk.text.languages import is_function_word
from latechunk.text.markdown import find_code_blocks

LIST_NUMBER = r"(?:\d{1,3}(?:\.\d{1,3}){0,5}|[^\W\d_]|[ivx]{2,5}|[IVX]{2,5})"
CJK_CHARACTER = r"[\u2e80-\ud7af\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]"
LINE_PREFIX = r"(?:[ \t]*+>(?![\d=]))*+[ \t]*+"
"""Indentation and quote markers."""

_MIN_WRAP_WIDTH = 24
_MAX_WRAP_WIDTH = 160
_MAX_TITLE_LENGTH = 60  # a longer line before a capitalized function word is wrapped prose
_MIN_FILL_RATIO = 0.8  # proportional fonts and manual wrapping leave ragged lines

_LINE = re.compile(f"({LINE_PREFIX})(.*)\n?")
_HEADING = re.compile(r"#{1,6}[ \t]")
_HORIZONTAL_RULE = re.compile(r"([-=~^*_+#])(?: ?\1){2,}+")
_TABLE_DELIMITER = re.compile(r"(?=.*\|)(?=.*-)[-:|+ \t]++")
_BULLET = re.compile(r"[-*+]\s|[•‣◦▪●○■□・]")
_ENUMERATOR = re.compile(
    rf"(?:\(?{LIST_NUMBER}\)|{LIST_NUMBER}\.|\[\^?\w{{1,3}}\]:?|[–—]|\d+(?:\.\d+)+(?= [A-Z]))\s"
    r"|\d{1,3}[、．）]|（\w{1,3}）"
)
# A header field, a speaker's turn or a log entry.
_RECORD = re.compile(
    r"[*_]{0,2}\w[\w.-]{0,30}(?: \w{1,20}){0,2}[*_]{0,2}(?::[*_]{0,2}(?:\s|$)|：)"
    r"|\[?(?:\d{2,4}[-/:]\d\d[-/:\]]|\w{3} +\d+ \d\d:|[A-Z]{4,7}\b[\]: ] *[\[\d])"
)
_TERMINATOR = r"(?:[.!?…؟۔।॥։።။][\"'”’“»)\]*_]*+(?!\S)|[。！？][”」』）]*+)"
_SENTENCE_PUNCTUATION = re.compile(rf"{_TERMINATOR}|[:;]\Z")
_SENTENCE_END = re.compile(rf"{_TERMINATOR}\Z")
_ITEM_END = re.compile(r"(?:[.:;!?]|; (?:and|or))\Z")
_INITIAL_END = re.compile(r" [^\W\d]\.\Z")
_INITIAL_OR_TITLE_END = re.compile(r" (?:[^\W\d]|[A-Z][a-z]{1,3})\.\Z")
_INCOMPLETE_END = re.compile(r"(?:[,，、،]|[^\W\d][-\xad])\Z")
_CJK = re.compile(CJK_CHARACTER)


@dataclass(slots=True)
class Block:
    start: int
    end: int
    kind: Literal["prose", "heading", "row", "code"]
    starts_paragraph: bool


class _Line(NamedTuple):
    start: int
    end: int
    prefix: str
    content: str


def find_blocks(text: str, open_fence: str = "") -> Iterator[Block]:
    """Yield the blocks of `text`, which has LF line endings. Blank lines are in no block."""
    position = 0
    for code in find_code_blocks(text, open_fence):
        yield from _parse_lines(text, position, code.start)
        yield Block(code.start, code.end, "code", _follows_blank_line(text, code.start))
        position = code.end
    yield from _parse_lines(text, position, len(text))


def _follows_blank_line(text: str, line_start: int) -> bool:
    previous_start = text.rfind("\n", 0, max(line_start - 1, 0)) + 1
    return not text[previous_start:line_start].strip(" \t\n>")


def _parse_lines(text: str, start: int, end: int) -> Iterator[Block]:
    lines = (
        _Line(match.start(), match.end(), match[1], match[2].strip())
        for match in _LINE.finditer(text, start, end)
    )
    for has_content, group in groupby(lines, lambda line: bool(line.content)):
        if has_content:
            paragraph = list(group)
            blocks = _parse_paragraph(paragraph)
            if blocks and _follows_blank_line(text, paragraph[0].start):
                blocks[0].starts_paragraph = True
            yield from blocks


def _parse_paragraph(lines: list[_Line]) -> list[Block]:
    """Return the blocks of consecutive non-blank `lines`."""
    has_sentences = len(lines) > 1 and any(
        _SENTENCE_PUNCTUATION.search(line.content) for line in lines
    )
    blocks: list[Block] = []
    first_line = previous_line = lines[0]
    follows_rule = in_table = False
    for line in lines:
        block = blocks[-1] if blocks and not follows_rule else None
        if _HORIZONTAL_RULE.fullmatch(line.content):
            is_underline = previous_line is first_line and len(first_line.content) < _MAX_WRAP_WIDTH
            if block and block.kind == "prose" and is_underline:
                block.kind, block.starts_paragraph = "heading", True
            follows_rule = True
            continue
        if block and _TABLE_DELIMITER.fullmatch(line.content):
            block.kind, in_table = "row", True
            continue
        # An overline belongs to its title.
        start = line.start if blocks else lines[0].start
        if _HEADING.match(line.content) and len(line.prefix.rpartition(">")[2]) < 4:
            blocks.append(Block(start, line.end, "heading", True))
        elif line.content.startswith("|") or (in_table and "|" in line.content):
            blocks.append(Block(start, line.end, "row", False))
        elif (
            block
            and block.kind == "prose"
            and _is_line_wrap(first_line, previous_line, line, has_sentences)
        ):
            block.end, previous_line = line.end, line
            continue
        else:
            blocks.append(Block(start, line.end, "prose", follows_rule))
        first_line = previous_line = line
        follows_rule = False
    return blocks


def _is_line_wrap(first_line: _Line, line: _Line, next_line: _Line, has_sentences: bool) -> bool:
    """Return whether `next_line` continues the block that runs from `first_line` to `line`.

    `has_sentences` is whether their paragraph has sentence punctuation, as logs and code do not.
    """
    content, next_content = line.content, next_line.content
    is_lowercase = next_content.lstrip("\"'“‘(*_")[:1].islower()
    quote_depth_change = next_line.prefix.count(">") - line.prefix.count(">")
    if quote_depth_change > 0 or (quote_depth_change < 0 and not is_lowercase):
        return False
    if _BULLET.match(next_content):
        return False

    ending = content[-16:]
    is_incomplete = bool(_INCOMPLETE_END.search(ending)) or (
        has_sentences and is_function_word(ending.rpartition(" ")[2])
    )
    in_list_item = bool(_BULLET.match(first_line.content) or _ENUMERATOR.match(first_line.content))
    has_hanging_indent = in_list_item and len(next_line.prefix) > len(first_line.prefix)
    if _ENUMERATOR.match(next_content):
        # A wrap can also put an initial, a number or an inline "(ii)" at the start of a line.
        starts_with_initial = first_line.content[0].isupper() and (
            not next_content[0].isupper() or _INITIAL_END.search(ending)
        )
        if in_list_item and not has_hanging_indent and not starts_with_initial:
            return False
        if _ITEM_END.search(ending) and not _INITIAL_OR_TITLE_END.search(ending):
            return False
        starts_list = next_content.startswith(("1.", "1)", "a.", "a)"))
        return is_incomplete or (has_sentences and not starts_list and _is_full(line, next_line))
    if _RECORD.match(next_content) and _RECORD.match(first_line.content):
        return False
    if is_incomplete or has_hanging_indent:
        return True
    if not has_sentences:
        return is_lowercase and content[-1].isalnum() and len(next_line.prefix) <= len(line.prefix)
    if _SENTENCE_END.search(ending):
        # The period may be an abbreviation's, which the sentence segmenter decides.
        return _is_full(line, next_line, min_width=_MIN_WRAP_WIDTH if is_lowercase else 0)
    if is_lowercase and content[-1] not in ":{}":
        return True
    next_word = next_content.partition(" ")[0]
    if len(next_word) > 1 and next_word.istitle() and is_function_word(next_word.lower()):
        return _is_full(line, next_line, min_width=_MAX_TITLE_LENGTH)
    return _is_full(line, next_line)


def _is_full(line: _Line, next_line: _Line, min_width: int = _MIN_WRAP_WIDTH) -> bool:
    """Return whether `line` has no capacity for the first word of `next_line`."""
    length = len(line.content)
    if _CJK.match(next_line.content):
        # Two columns per character, and a line can wrap after any of them.
        word_length, min_width = 4, min_width // 2
    else:
        word_length = len(next_line.content.partition(" ")[0])
    required_width = max(min_width, _MIN_FILL_RATIO * len(next_line.content))
    return length <= _MAX_WRAP_WIDTH and length + 1 + word_length >= required_width
