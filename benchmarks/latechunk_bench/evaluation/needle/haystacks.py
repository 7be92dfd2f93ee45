"""Load the needles, and generate the haystacks that they are inserted into."""

import tomllib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from random import Random

from latechunk.errors import LatechunkError
from latechunk.text.chunking import split_sentences

FORMS = ("plain", "inverted", "literal")
EXPANSIONS = (0, 100, 150, 250)

_PASSAGE_TOKENS = 250
_BLOCK_SENTENCES, _MAX_BLOCKS = 20, 100


@dataclass(frozen=True)
class Needle:
    category: str
    question: str
    forms: dict[str, str]
    related: list[str]

    def expand_question(self, word_count: int) -> str:
        """Return the question followed by `word_count` related words."""
        return " ".join([self.question, *self.related[:word_count]])


def load_needles() -> list[Needle]:
    """Load the needles with their categories interleaved, so that any prefix is balanced."""
    definitions = tomllib.loads(
        Path(__file__).with_name("needles.toml").read_text(encoding="utf-8")
    )
    names = definitions.pop("names")
    by_category = [
        [(name, section, entry) for entry in section["needles"]]
        for name, section in definitions.items()
    ]
    interleaved = (entry for entries in zip(*by_category, strict=True) for entry in entries)
    return [
        Needle(
            category,
            entry["question"],
            {form: entry[form].format(name=name) for form in FORMS},
            list(dict.fromkeys(f"{entry['related']} {shared['related']}".split())),
        )
        for (category, shared, entry), name in zip(interleaved, names, strict=True)
    ]


class HaystackGenerator:
    """Samples sentences from `texts`. `count_tokens` returns what each adds to a document."""

    def __init__(
        self, texts: Sequence[str], count_tokens: Callable[[list[str]], list[int]]
    ) -> None:
        normalized = (
            " ".join(sentence.split()) for text in texts for sentence in split_sentences(text)
        )
        sentences = [sentence for sentence in normalized if sentence]
        # Counting takes a forward pass, so sample evenly spaced blocks of a large corpus.
        starts = range(0, len(sentences), _BLOCK_SENTENCES)
        block_starts = starts[:: len(starts) // _MAX_BLOCKS + 1]
        sentences = [
            sentence
            for start in block_starts
            for sentence in sentences[start : start + _BLOCK_SENTENCES]
        ]
        pairs = zip(sentences, count_tokens(sentences), strict=True)
        self._sentences = [pair for pair in pairs if 0 < pair[1] <= _PASSAGE_TOKENS]
        if not self._sentences:
            raise LatechunkError(f"--text has no sentence of 1 to {_PASSAGE_TOKENS} tokens")

    def generate_haystack(self, max_tokens: int, rng: Random) -> list[tuple[str, int]]:
        """Return sentences with their token counts, from random passages, up to `max_tokens`."""
        haystack: list[tuple[str, int]] = []
        for _ in range(max_tokens):  # extra attempts fill the last few tokens
            capacity = min(max_tokens, _PASSAGE_TOKENS)
            start = rng.randrange(len(self._sentences))
            passage = self._sentences[start : start + capacity]
            selected = passage[
                : bisect_right(list(accumulate(count for _, count in passage)), capacity)
            ]
            haystack += selected
            max_tokens -= sum(count for _, count in selected)
        return haystack


def insert_needle(haystack: list[tuple[str, int]], needle: str, position: float) -> list[str]:
    """Insert `needle` at the sentence boundary nearest to the fraction `position` of the tokens."""
    boundaries = [0, *accumulate(count for _, count in haystack)]
    index = min(
        range(len(boundaries)), key=lambda i: abs(boundaries[i] - position * boundaries[-1])
    )
    chunks = [sentence for sentence, _ in haystack]
    return [*chunks[:index], needle, *chunks[index:]]
