from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from latechunk.bundle.loader import Bundle
from latechunk.text.chunking import (
    MAX_SENTENCE_CHARACTERS,
    split_by_token_count,
    split_paragraphs,
    split_sentences,
)
from support import TEXTS

FRAGMENTS = [*"aZ1 \n.?。\0😀\u0301\ufeff\u2028", "\r\n", "Dr. ", "The end. ", "\n\n"]
FRAGMENTS += [
    "\n```",
    "\n# ",
    "\n|",
    "\ufdd0",
    "\n> ",
    "\n- ",
    "\n---",
    "\r",
    "*",
    "`",
    "(",
    ")",
    "ß",
]
ANY_TEXT = st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join)


@pytest.mark.parametrize(
    "expected",
    [
        ["It rained.", " We left.", " No full stop"],
        ["Ask Dr. Roe about $4.25.", " J. Doe agrees."],
        ["A line that is\nwrapped by hand.\n\n", "# Heading\n\n", "1. First item\n", "2. Second"],
        ["A line that is\r\nwrapped on Windows.\r\n", "Next."],
        ["灯塔很高。", "海很蓝。"],
        ["नदी बहती है।", " पानी ठंडा है।"],
        ["هل وصلت؟", " نعم."],
        ["\n\n  é 中 😀.", " Then more.\n\n\n"],
        [" \n "],
        [],
    ],
)
def test_split_sentences_finds_boundaries(expected):
    assert split_sentences("".join(expected)) == expected


HEADING, CODE = "## 2. Fit it. Then test\n\n", "```sh\n# One. Two\n\nmake. It\n# Three\n```\n\n"
TABLE = [
    "| Part | Note |\n|---|:-:|\n",
    "| Seal | Worn. Replace it. |\n",
    "| Pin | Fine. Keep. |\n\n",
]
MARKDOWN = [
    HEADING,
    "open the lid.",
    " Look in.\n\n",
    CODE,
    *TABLE,
    "Last words.\n",
    "# End\n",
    "Go.",
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_chunking_preserves_markdown_blocks(newline):
    units = [unit.replace("\n", newline) for unit in MARKDOWN]
    text = "".join(units)
    assert split_sentences(text) == units
    boundaries = [0, 3, 4, 7, 8, 10]
    assert split_paragraphs(text) == ["".join(units[a:b]) for a, b in pairwise(boundaries)]
    for size in range(48, len(text)):
        chunks = split_by_token_count(text, size, len)
        assert max(map(len, chunks)) <= size
        assert units[0] + units[1] in chunks[0]
        assert all(any(unit.strip() in chunk for chunk in chunks) for unit in units), size


def test_tilde_underline_does_not_open_code_block():
    assert split_sentences("Title\n~~~~~\n\nOne. Two.")[-2:] == ["One.", " Two."]


@pytest.mark.parametrize(
    "split_text",
    [split_sentences, split_paragraphs, lambda text: split_by_token_count(text, 9, len)],
)
@given(text=ANY_TEXT)
def test_chunks_cover_any_text(split_text, text):
    chunks = split_text(text)
    assert "".join(chunks) == text
    assert all(chunks)


@pytest.mark.parametrize("text", ["word " * 2000, "น้ำขึ้นตอนเที่ยงคืน" * 400, "x" * 5000])
def test_split_sentences_bounds_text_without_punctuation(text):
    chunks = split_sentences(text)
    assert "".join(chunks) == text
    assert max(map(len, chunks)) <= MAX_SENTENCE_CHARACTERS


def test_split_by_token_count_is_linear_without_boundaries():
    def count_measured_characters(length):
        lengths = []
        split_by_token_count("中" * length, 50, lambda text: lengths.append(len(text)) or len(text))
        return sum(lengths)

    assert count_measured_characters(40_000) < 4.5 * count_measured_characters(10_000)


@pytest.mark.parametrize("name", TEXTS)
def test_sized_chunks_fit_and_cover_text(models, name):
    count_tokens = Bundle(models.get_bundle("tiny", "float")).load_tokenizer().count_tokens
    chunks = split_by_token_count(TEXTS[name], 48, count_tokens)
    assert "".join(chunks) == TEXTS[name]
    assert 24 < max(map(count_tokens, chunks)) <= 48
