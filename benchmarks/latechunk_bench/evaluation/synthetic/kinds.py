"""The twelve kinds of context dependence.

An answer has the same text in every document of a near-duplicate group, except for its amount. Only
the evidence contains the `{key}` that distinguishes the documents.
"""

from typing import NamedTuple


class ContextKind(NamedTuple):
    keys: str
    """The name of the list of keys in `words.toml`."""
    evidence: list[str]
    """Sentences that are all required."""
    answer: str
    question: str
    gap: int
    """The sentence count between the evidence and the answer, or `AT_DOCUMENT_START`."""
    restatement: str | None = None
    """An alternative to the evidence, at the end of the document."""


AT_DOCUMENT_START = -1

CONTEXT_KINDS = {
    "entity identity": ContextKind(
        "entity",
        ["This document is drawn up for {key}, the client."],
        "The client's {measure} is {amount}.",
        "What is the {measure} of {key}",
        AT_DOCUMENT_START,
        "Signed on behalf of {key}.",
    ),
    "period or version": ContextKind(
        "year",
        ["This edition covers the year {key}."],
        "In the period covered, the {measure} came to {amount}.",
        "What was the {measure} in {key}",
        AT_DOCUMENT_START,
        "End of the edition for {key}.",
    ),
    "definitions and aliases": ContextKind(
        "thing",
        ['"The Facility" means the area marked B.', "The area marked B is the {key}."],
        "For the Facility, the {measure} is {amount}.",
        "What is the {measure} for the {key}",
        AT_DOCUMENT_START,
    ),
    "table structure": ContextKind(
        "city",
        ["| Item | {key} office |\n|---|---|\n"],
        "| {measure} | {amount} |\n",
        "What is the {measure} at the {key} office",
        3,
    ),
    "conditions and exceptions": ContextKind(
        "condition",
        ["An exception applies {key}."],
        "In that case the {measure} becomes {amount}.",
        "What is the {measure} {key}",
        1,
    ),
    "references and pronouns": ContextKind(
        "person",
        ["The review was led by {key}."],
        "She estimated the {measure} at {amount}.",
        "What did {key} estimate the {measure} to be",
        1,
    ),
    "list order": ContextKind(
        "sites",
        ["The sites were visited in this order: {order}."],
        "At the second of them, the {measure} was {amount}.",
        "What was the {measure} at {key}",
        1,
    ),
    "section scope": ContextKind(
        "section",
        ["## Rules for {key}\n\n"],
        "Under this heading, the {measure} is limited to {amount}.",
        "What is the limit on the {measure} for {key}",
        4,
    ),
    "speaker attribution": ContextKind(
        "speaker",
        ["In the minutes below, the second speaker is {key}."],
        "Second speaker: I would set the {measure} at {amount}.",
        "Where would {key} set the {measure}",
        3,
    ),
    "changes over time": ContextKind(
        "month",
        ["An amendment replaces the earlier figures.", "It takes effect in {key}."],
        "From then on, the {measure} stands at {amount}.",
        "What is the {measure} from {key} onwards",
        2,
    ),
    "cause and effect": ContextKind(
        "cause",
        ["Operations were badly disrupted by a {key}."],
        "As a result, the {measure} rose to {amount}.",
        "What did the {measure} rise to because of the {key}",
        2,
    ),
    "figurative or cross-lingual meaning": ContextKind(
        "sayings",
        ["{saying}"],
        "At such times the {measure} is {amount}.",
        "What is the {measure} {key}",
        0,
    ),
}
