"""A retrieval dataset: documents and labeled queries."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from latechunk.errors import LatechunkError
from latechunk.utils.serialization import Key, to_stored

Span = tuple[int, int]
"""A half-open range of character offsets."""

Documents = dict[str, str | list[str]]
"""The text or the chunks of each document, by id."""


@dataclass(frozen=True)
class GoldLabel:
    """A relevance label: a document, its relevance grade, and the spans that answer a query."""

    document: Annotated[str, Key("document")]
    answers: Annotated[list[Span], Key("answers")] = field(default_factory=list)
    evidence: Annotated[list[list[list[Span]]], Key("evidence")] = field(default_factory=list)
    """Groups of alternatives. An alternative is satisfied only by all of its spans."""
    grade: Annotated[int, Key("grade")] = 1


@dataclass(frozen=True)
class Query:
    id: Annotated[str, Key("id")]
    query: Annotated[str, Key("query")]
    gold: Annotated[list[GoldLabel], Key("gold")]
    kind: Annotated[str, Key("kind")] = ""
    decoys: Annotated[list[GoldLabel], Key("decoys")] = field(default_factory=list)
    """Hard negatives: spans that resemble the answer, in near-duplicates of its document."""


class Dataset:
    """Documents are sorted by the hashes of their ids, so that tie-breaking favors no label.

    With `is_beir`, BEIR's protocol applies: a gold document may be absent from `documents`, a
    query may have no gold document, and a query never retrieves the document with its own id.
    """

    def __init__(
        self,
        name: str,
        documents: Documents,
        queries: list[Query],
        *,
        is_beir: bool = False,
    ) -> None:
        ids = sorted(documents, key=lambda id: hashlib.sha256(ascii(id).encode()).digest())
        self.name, self.queries, self.is_beir = name, queries, is_beir
        self.contents = [documents[id] for id in ids]
        self.document_indices = {id: index for index, id in enumerate(ids)}
        if not queries:
            raise LatechunkError(f"{name} has no labeled query")
        if not is_beir:
            for query in queries:
                self._validate_query(query)
        elif not any(gold.document in documents for query in queries for gold in query.gold):
            raise LatechunkError(f"{name}: no relevant corpus-id in qrels is an _id in the corpus")

    def get_text(self, index: int) -> str:
        """Return the full text of the document at `index`."""
        content = self.contents[index]
        return content if isinstance(content, str) else "".join(content)

    def write(self, path: Path) -> None:
        """Write the documents and queries to `path` as JSON Lines."""
        documents = (
            {"id": id, "text": self.contents[index]} for id, index in self.document_indices.items()
        )
        records = [*documents, *map(to_stored, self.queries)]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))

    def _validate_query(self, query: Query) -> None:
        context = f"{self.name}: the query {query.id!r}"
        if not query.gold:
            raise LatechunkError(f"{context} has no gold document")
        for gold in [*query.gold, *query.decoys]:
            if gold.document not in self.document_indices:
                raise LatechunkError(
                    f"{context} names the document {gold.document!r}, which is missing"
                )
            if gold.grade < 1:
                raise LatechunkError(f"{context} has grade={gold.grade}, and the minimum is 1")
            if not all(group and all(group) for group in gold.evidence):
                raise LatechunkError(f"{context} has an empty list in its evidence")
            text = self.get_text(self.document_indices[gold.document])
            evidence = (span for group in gold.evidence for spans in group for span in spans)
            for start, end in [*gold.answers, *evidence]:
                if not 0 <= start < end <= len(text) or text[start:end].isspace():
                    raise LatechunkError(
                        f"{context} has the span [{start}, {end}], which is blank or outside the "
                        f"{len(text):,} characters of {gold.document!r}"
                    )
