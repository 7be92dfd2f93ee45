"""Select the language whose abbreviations apply. Callers do not declare a text's language."""

import unicodedata

FUNCTION_WORDS = {
    language: frozenset(words.split())
    for language, words in {
        "en": "a an and are as at be but by for from he i if in is it of on or she that the there"
        " these they this to was we were which with you",
        "de": "aber als am auch auf bei beim das dem den der des die diese ein eine er es für ich"
        " im in ist mit nach nicht seit sie siehe sind und vom von war wir wird zu zum zur",
        "fr": "a au avec ce dans de des du elle en est et il je la le les nous on par pas pour que"
        " qui sont sur un une voir à",
        "es": "a al con de del el en es la las lo los no para por que se su un una y",
        "pt": "a ao as com da de do dos em na no não o os para por que se um uma é",
        "it": "a al che con da del della di e gli i il in la le non per si sono un una è",
        "nl": "aan dat de die een en er het hij ik in is met niet op te van voor zijn",
        "da": "af at av de den der det en er et for har i ikke jeg med og på som til",
        "fi": "ei että hän ja kun mutta myös oli on ovat se tämä",
        "pl": "do i jest na nie o od oraz po przez się to w z że",
        "sk": "a aj ako do je jako jsou na od pre pro sa se sú v ve z že",
        "tr": "bir bu da de gibi ile için olarak ve çok",
        "ru": "а в во для если за и из к как мы на не но он она они по при с так что эта это этот",
    }.items()
}
"""The most frequent words of each language. English is first, and wins a tie."""

ORDINAL_PERIOD_LANGUAGES = frozenset({"de", "da", "fi", "pl", "sk", "tr"})
"""These write an ordinal as a number and a period, as in `3. Oktober`."""

_SCRIPT_LANGUAGES = {
    "ARABIC": "ar",
    "BENGALI": "bn",
    "CYRILLIC": "ru",
    "DEVANAGARI": "hi",
    "GREEK": "el",
    "GUJARATI": "gu",
    "GURMUKHI": "pa",
    "KANNADA": "kn",
    "MALAYALAM": "ml",
    "TAMIL": "ta",
    "TELUGU": "te",
}
_VOCABULARY = frozenset[str]().union(*FUNCTION_WORDS.values())


def is_function_word(word: str) -> bool:
    """Return whether `word` is a lowercase function word of any language."""
    return word in _VOCABULARY


def detect_language(word: str, context: str) -> str:
    """Return the ISO 639 code for the script of `word`, or else for the words of `context`."""
    script = unicodedata.name(word[0], "").partition(" ")[0]
    if script in _SCRIPT_LANGUAGES:
        return _SCRIPT_LANGUAGES[script]
    words = _VOCABULARY.intersection(context.lower().split())
    if words <= FUNCTION_WORDS["en"]:
        return "en"
    return max(FUNCTION_WORDS, key=lambda language: len(FUNCTION_WORDS[language] & words))
