"""Read the records of a dataset file, and the JSON Lines format that `Dataset.write` produces."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import index
from typing import Any

from latechunk.corpus.readers.tables import READERS, ReaderConfig
from latechunk.errors import LatechunkError
from latechunk.io.files import InputFile
from latechunk.utils.serialization import from_stored
from latechunk_bench.evaluation.dataset import Dataset, Documents, GoldLabel, Query, Span


def read_json_lines(file: InputFile) -> Dataset:
    """Read a dataset from `file`, in which each record is a document or a query."""
    documents: Documents = {}
    queries = []
    for source_location, fields in iter_records(file):
        with wrap_parse_errors(source_location):
            if "query" in fields:
                gold, decoys = (
                    [_parse_gold(label) for label in fields.get(key, [])]
                    for key in ("gold", "decoys")
                )
                queries.append(
                    Query(
                        str(fields["id"]),
                        fields["query"],
                        gold,
                        str(fields.get("kind", "")),
                        decoys,
                    )
                )
            else:
                add_document(documents, fields["id"], fields["text"])
    return Dataset(file.name, documents, queries)


def iter_records(
    file: InputFile, file_format: str = "jsonl", text_column: str = "text"
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the source location and the fields of each record of `file`.

    An invalid record raises `LatechunkError`, because a score on a partial dataset would mislead.
    """
    with file.wrap_read_errors():
        for row in READERS[file_format](file, ReaderConfig(text_column=text_column)):
            if isinstance(row.fields, str):
                raise LatechunkError(f"{row.source_location}, {row.fields}")
            yield row.source_location, row.fields


def add_document(documents: Documents, id: object, text: str | list[str]) -> None:
    """Add `text` to `documents` under `id`. Raise `ValueError` if either is invalid."""
    if str(id) in documents:
        raise ValueError(f"the id {id!r} is a duplicate")
    if not isinstance(text, str | list) or (
        isinstance(text, list) and not all(isinstance(chunk, str) for chunk in text)
    ):
        raise ValueError(f"text={text!r:.60} must be a string or a list of strings")
    documents[str(id)] = text


@contextmanager
def wrap_parse_errors(source_location: str) -> Iterator[None]:
    """Convert a parsing error into a `LatechunkError` that names `source_location`."""
    try:
        yield
    except KeyError as error:
        raise LatechunkError(f"{source_location}, lacks {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise LatechunkError(f"{source_location}, has an invalid format: {error}") from error


def _parse_gold(fields: dict[str, Any]) -> GoldLabel:
    def parse_spans(pairs: Any) -> list[Span]:
        return [(index(start), index(end)) for start, end in pairs]

    gold = from_stored(GoldLabel, fields, "a label")
    groups = [list(map(parse_spans, group)) for group in gold.evidence]
    return GoldLabel(str(gold.document), parse_spans(gold.answers), groups, index(gold.grade))
