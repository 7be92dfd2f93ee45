"""Find the sentence boundaries inside one block of prose.

ICU proposes boundaries (UAX #29) on a copy of the text in which line wraps and inline markup are
masked. sentencex, which has abbreviation lists, then checks each period. It receives three words
at a time: on whole paragraphs it never splits a quotation or a list item, and unbalanced quotation
marks take it quadratic time.
"""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise

import sentencex
from icu4py.breakers import SentenceBreaker

from latechunk.text.blocks import CJK_CHARACTER, LINE_PREFIX, LIST_NUMBER
from latechunk.text.languages import FUNCTION_WORDS, ORDINAL_PERIOD_LANGUAGES, detect_language

_MAX_ABBREVIATION_LENGTH = 12
_LOOKAROUND_LENGTH = 48
_LANGUAGE_CONTEXT_LENGTH = 120

# Absent from sentencex's lists, and almost never the last word of a sentence.
_EXTRA_ABBREVIATION = re.compile(
    "abb|abs|anm|approx|appx|assoc|av|bd|bspw|ch|chap|dipl.-ing|dra|eqs?|evtl|ex[ck]l|figs"
    "|ggü|hrn|in[ck]l|kap|refs|resp|sect|sra|srta|suppl|univ|vols?|ziff|zzgl|рис|табл|гл|ст"
    "|डॉ|प्रो|रु|श्री|ডা",
    re.IGNORECASE,
)
# Never the last word of a sentence, whatever follows.
_PREPOSITIVE_ABBREVIATION = re.compile(r"Dr|Mrs?|Ms|Prof|cf|e\.g|i\.e|vs?|viz")
# In sentencex's English list, but words, names or months unless an identifier follows.
_AMBIGUOUS_ENGLISH_WORD = re.compile(
    "arc|ark|art|bart|cal|con|fed|ida|ill|ken|ma|may|me|miss|no|ok|ore|penn|tex|yahoo"
    "|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(r"\w*\d\w*\.?|[A-Z]{2,}\.?|[A-Z]\.")
_LOWERCASE_BEFORE_NAME = re.compile("al|dr|mrs?|prof|st")

_LINE_WRAP = re.compile(f"\n{LINE_PREFIX}")
_CODE_OR_LINK = re.compile(
    r"`(?<!``)(`{0,2})[^`]{1,300}+`\1"
    r"|!?\[[^\[\]]{0,300}+\]\([^()]{0,500}+(?:\([^()]{0,100}+\)[^()]{0,300}+)?\)"
    r"|<[a-z][^<>]{0,300}+>"
)
_EMPHASIS_OR_PARENTHESES = re.compile(
    r"\*(?<![\w*]\*)(\*{0,2})[^\s*][^*]{0,300}+(?<!\s)\*\1"
    r"|_(?<!\w_)(_{0,2})[^\s_][^_]{0,300}+(?<!\s)_\2"
    r"|~~[^\s~][^~]{0,300}+~~|\([^()]{1,200}+\)|（[^（）]{1,100}+）|《[^《》]{1,100}+》"
)
_INNER_TERMINATOR = re.compile(r"[.!?。！？](?=[\W_]*+\w)")
# Closing markup and footnote references, which belong to the sentence before them.
_TRAILER = re.compile(
    r"[.!?。！？](?:(?:[\"'”’)*_~⁰¹²³⁴-⁹]| ?\[\^?\d[\d,–\- ]{0,30}\]|</\w{1,10}>| »(?!\w))++"
    r"|(?<=[a-z]{4}\.)\d{1,3}(?:[,–-]\d{1,3}){0,9}(?= [A-Z]))"
)
# ICU ends no sentence before a lowercase word: "mRNA", "https://", or "people" in "20 people".
_UNCAPITALIZED_START = re.compile(
    r"[.!?](?:\)*+ ++(?:[a-z]{1,3}[A-Z]|https?:)|(?<=[^\W\d]{5}\.) ++\d)"
)
_LOWERCASE_START = re.compile(r"[.!?] ++[^\W\d_]")

_GREEK_QUESTION_MARK = re.compile(r";(?<=[ά-ώ]{2};)")

# The common case: a word that is longer than any abbreviation, and then a word.
_UNAMBIGUOUS_END = re.compile(r"[a-z]{7}\. \w")
_PARENTHETICAL_CITATION = re.compile(r"\([^()]*+\)\.")
_ASCII_END = re.compile(r"[.!?][^\w\s]*+\Z")
_CJK = re.compile(CJK_CHARACTER)
_QUOTATIVE = re.compile("と|って|라고|하고")
_ALPHANUMERIC = re.compile(r"[^\W_]")
_LABEL = re.compile(
    rf"(?:\W*+|.*: ){LIST_NUMBER}\.\W*+|\W*+[A-Z][a-zA-Z]{{2,}} (?:\d{{1,3}}|[IVX]+)\.\W*+"
)
_WORD_OPENERS = "\"'“‘„«([*_"
_NEXT_WORD = re.compile(r"[\"'“‘„«*_]*+(\w++\.?|§)")


def find_sentence_starts(text: str) -> Iterator[int]:
    """Yield the offset in `text` of each sentence after the first."""
    masked = _mask_markup(text)
    start = 0
    candidates = SentenceBreaker(_capitalize_starts(masked), "en")
    for end, next_end in pairwise(accumulate(map(len, candidates))):
        if _UNAMBIGUOUS_END.match(masked, max(end - 9, 0), end + 1) or (
            _ALPHANUMERIC.search(masked, end, next_end) and _is_sentence_end(masked, start, end)
        ):
            # A tokenizer gives a space to the word after it, and so does the boundary.
            content_end = start + len(masked[start:end].rstrip())
            yield text.rfind("\n", content_end, end) + 1 or end - (text[end - 1] == " ")
            start = end


def _mask_markup(text: str) -> str:
    """Return `text` with the same offsets and no terminator inside inline markup."""
    text = _LINE_WRAP.sub(lambda match: " " * len(match[0]), text)
    text = _GREEK_QUESTION_MARK.sub("?", text.replace("\xa0", " ").replace("\u202f", " "))
    text = _CODE_OR_LINK.sub(lambda match: "X" * len(match[0]), text)
    text = _EMPHASIS_OR_PARENTHESES.sub(lambda match: _INNER_TERMINATOR.sub("-", match[0]), text)
    return _TRAILER.sub(lambda match: match[0][0].ljust(len(match[0]), ")"), text)


def _capitalize_starts(text: str) -> str:
    """Return `text` with the same offsets and a capital wherever a sentence may start."""
    pattern = _LOWERCASE_START if text.islower() else _UNCAPITALIZED_START
    return pattern.sub(lambda match: re.sub(r"\w", "X", match[0]), text)


def _is_sentence_end(text: str, start: int, end: int) -> bool:
    """Return whether the sentence that starts at `start` ends at ICU's boundary `end`."""
    before = text[max(start, end - _LOOKAROUND_LENGTH) : end]
    after = text[end : end + _LOOKAROUND_LENGTH]
    if before.rstrip().endswith(("」", "』", ")")) and _QUOTATIVE.match(after):
        return False
    if _PARENTHETICAL_CITATION.match(after):
        return False
    if _ASCII_END.search(before[-4:]) and not _CJK.match(after):
        return False  # no space follows, as in a URL's query
    if end - start < _LOOKAROUND_LENGTH and _LABEL.fullmatch(before):
        return False
    sentence = before.rstrip().rstrip(")")
    if sentence.endswith(("!", "?")):
        return not (after.partition(" ")[0].islower() and not before.islower())
    if not sentence.endswith("."):
        return True
    head, _, word = sentence[:-1].rpartition(" ")
    word = word.lstrip(_WORD_OPENERS)
    if not 0 < len(word) <= _MAX_ABBREVIATION_LENGTH:
        return True
    context = text[max(end - _LANGUAGE_CONTEXT_LENGTH, 0) : end + _LANGUAGE_CONTEXT_LENGTH]
    previous_word = head.rstrip().rpartition(" ")[2].lstrip(_WORD_OPENERS)
    next_word = match[1] if (match := _NEXT_WORD.match(after)) else "(X"
    return not _is_abbreviation(previous_word, word, next_word, detect_language(word, context))


def _is_abbreviation(previous_word: str, word: str, next_word: str, language: str) -> bool:
    """Return whether the period after `word` marks an abbreviation or an ordinal, and no end."""
    precedes_number = next_word[0].isdigit()
    precedes_function_word = next_word.lower() in FUNCTION_WORDS.get(language, ())
    if _PREPOSITIVE_ABBREVIATION.fullmatch(word):
        return True
    if word.isdigit():
        return language in ORDINAL_PERIOD_LANGUAGES and len(word) < 4 and not precedes_function_word
    if _EXTRA_ABBREVIATION.fullmatch(word):
        return not precedes_function_word
    # A short word in a citation: "Cir. 1994", "R. Civ. P." or "gem. §".
    is_between_initials = previous_word.endswith(".") and next_word[1:] == "."
    if len(word) <= 4 and (
        next_word == "§" or (word.istitle() and (precedes_number or is_between_initials))
    ):
        return True
    if language == "en":
        if _AMBIGUOUS_ENGLISH_WORD.fullmatch(word):
            return bool(_IDENTIFIER.fullmatch(next_word))
        if _is_final_by_case(word, next_word):
            return False
    elif word.islower() and precedes_function_word:
        return False
    elif len(letter := word.rpartition(".")[2]) == 1 and letter.lower() != letter.upper():
        return True
    head = f"{previous_word} {word}. "
    # English names occur in every language, with their "Inc." and "St.".
    return any(
        len(head) not in accumulate(map(len, sentencex.segment(code, head + next_word)))
        for code in ({language, "en"} if word.istitle() else {language})
    )


def _is_final_by_case(word: str, next_word: str) -> bool:
    """Return whether English `word` is a unit ("4 h.") or an acronym ("CT.") before a capital.

    sentencex ignores case, and takes these for abbreviations such as "H." and "Ct.".
    """
    if not word.isalpha() or not next_word[0].isupper():
        return False
    if word.islower():
        return not _LOWERCASE_BEFORE_NAME.fullmatch(word)
    return len(word) > 1 and word.isupper() and not next_word.isupper()
