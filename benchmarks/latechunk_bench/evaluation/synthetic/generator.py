"""Generate groups of near-duplicate documents, with labels that are known by construction."""

import tomllib
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import Any

from latechunk.errors import LatechunkError
from latechunk_bench.evaluation.dataset import Dataset, Documents, GoldLabel, Query, Span
from latechunk_bench.evaluation.synthetic.kinds import AT_DOCUMENT_START, CONTEXT_KINDS

GROUP_SIZE = 4

_WORDS = tomllib.loads(Path(__file__).with_name("words.toml").read_text(encoding="utf-8"))
_KEYS = _WORDS["keys"] | {"sayings": list(_WORDS["sayings"])}

Fields = dict[str, str]


def generate_dataset(group_count: int = 8, padding: int = 6, seed: int = 0) -> Dataset:
    """Generate `group_count` groups of near-duplicate documents and their queries from `seed`.

    `padding` is the number of filler sentences between one kind's passage and the next.
    """
    rng = Random(seed)
    max_group_count = len(_WORDS["subjects"]) * len(_WORDS["domains"])
    if not 1 <= group_count <= max_group_count:
        raise LatechunkError(f"families={group_count} must be from 1 to {max_group_count}")
    subjects = rng.sample(_WORDS["subjects"], len(_WORDS["subjects"]))
    domains = list(_WORDS["domains"].values())
    documents: Documents = {}
    queries = []
    for group_index in range(group_count):
        cycle_index, subject_index = divmod(group_index, len(subjects))
        domain = domains[(subject_index + cycle_index) % len(domains)]
        title, layout_seed = f"{subjects[subject_index]} {domain['title']}", rng.random()
        members = {
            f"{group_index}-{member}": (
                _Document(title, domain, fields, padding, Random(layout_seed)),
                fields,
            )
            for member, fields in enumerate(_generate_group_fields(domain, rng))
        }
        for document_id, (document, fields) in members.items():
            documents[document_id] = document.text
            for label, kind in CONTEXT_KINDS.items():
                question = f"{kind.question.format(**fields[label])} in the {title}?"
                decoys = [
                    GoldLabel(other_id, [other.answers[label]])
                    for other_id, (other, _) in members.items()
                    if other_id != document_id
                ]
                gold = GoldLabel(
                    document_id,
                    [document.answers[label]],
                    [document.evidence[label], [[document.title]]],
                )
                queries.append(Query(f"{document_id} {label}", question, [gold], label, decoys))
    return Dataset(f"synthetic (seed {seed})", documents, queries)


def _generate_group_fields(domain: dict[str, Any], rng: Random) -> list[dict[str, Fields]]:
    members: list[dict[str, Fields]] = [{} for _ in range(GROUP_SIZE)]
    measures = rng.sample(domain["measures"], len(CONTEXT_KINDS))
    for (label, kind), measure in zip(CONTEXT_KINDS.items(), measures, strict=True):
        keys = rng.sample(_KEYS[kind.keys], GROUP_SIZE)
        for member, amount in enumerate(rng.sample(range(110, 990), GROUP_SIZE)):
            members[member][label] = {
                "key": keys[member],
                "order": ", ".join(
                    keys[(member + step - 1) % GROUP_SIZE] for step in range(GROUP_SIZE)
                ),
                "saying": _WORDS["sayings"].get(keys[member], ""),
                "measure": measure,
                "amount": f"${amount * 10:,}",
            }
    return members


class _Document:
    """`layout_rng` has the same seed throughout a group, so only `fields` differ."""

    def __init__(
        self,
        title: str,
        domain: dict[str, Any],
        fields: dict[str, Fields],
        padding: int,
        layout_rng: Random,
    ) -> None:
        self.text = ""
        self.answers: dict[str, Span] = {}
        self.evidence: dict[str, list[list[Span]]] = defaultdict(list)
        self._domain, self._fields, self._layout_rng = domain, fields, layout_rng

        self.title = self._append_text(f"# The {title}\n\n")
        for label, kind in CONTEXT_KINDS.items():
            if kind.gap == AT_DOCUMENT_START:
                self._add_evidence(label, kind.evidence)
        for number, label in enumerate(
            layout_rng.sample(list(CONTEXT_KINDS), len(CONTEXT_KINDS)), 1
        ):
            self._add_passage(number, label, padding)
        self._add_padding(padding)
        for label, kind in CONTEXT_KINDS.items():
            if kind.restatement:
                self._add_evidence(label, [kind.restatement])

    def _add_passage(self, number: int, label: str, padding: int) -> None:
        kind = CONTEXT_KINDS[label]
        self._append_text(f"\n\n## Part {number}\n\n")
        self._add_padding(padding)
        self._append_text("\n\n")
        if kind.gap != AT_DOCUMENT_START:
            self._add_evidence(label, kind.evidence)
        if kind.answer.startswith("|"):
            for item in self._layout_rng.sample(
                ["postage", "stationery", "coffee", "flowers"], kind.gap
            ):
                self._append_text(f"| {item} | ${self._layout_rng.randrange(20, 99)} |\n")
        else:
            self._add_padding(kind.gap)
        self.answers[label] = self._append_text(kind.answer.format(**self._fields[label]))

    def _add_evidence(self, label: str, sentences: list[str]) -> None:
        self.evidence[label].append(
            [self._append_text(sentence.format(**self._fields[label])) for sentence in sentences]
        )

    def _add_padding(self, sentence_count: int) -> None:
        word_lists = self._domain["actors"], self._domain["duties"], *_WORDS["filler"].values()
        for _ in range(sentence_count):
            self._append_text("{} {} {}{}.".format(*map(self._layout_rng.choice, word_lists)))

    def _append_text(self, segment: str) -> Span:
        if segment.startswith("\n"):
            self.text = self.text.rstrip()
        elif self.text and not self.text.endswith("\n"):
            self.text += " "
        self.text += segment
        return len(self.text) - len(segment), len(self.text.rstrip())
