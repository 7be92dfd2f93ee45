"""Load retrieval datasets in public formats: SQuAD, BEIR, ConTEB and Chroma's."""

import csv
import json
import re
from collections import defaultdict
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from latechunk.errors import LatechunkError
from latechunk.io.files import InputFile, find_files
from latechunk_bench.evaluation.dataset import Dataset, Documents, GoldLabel, Query, Span
from latechunk_bench.evaluation.records import (
    add_document,
    iter_records,
    read_json_lines,
    wrap_parse_errors,
)

_SHARD_SUFFIX = re.compile(r"-\d+(-of-.*)?$")  # as in train-00000-of-00002

# Each corpus of Chroma's set is one file. In finance, a report ends with short questions on it.
_DOCUMENT_START_PATTERNS = {
    "chatlogs": r"^(?=\[\{)",
    "finance": r"\?.{0,40}\n\n(?=[^?\n]+$)",
    "pubmed": r"^(?=PMID: )",
    "wikitexts": r"^(?= = [^=\n]+ = $)",
}


def load_dataset(path: str, split: str | None = None) -> Dataset:
    """Load `split` of the dataset at `path`. The format is detected from the file layout."""
    directory = Path(path)
    if not directory.is_dir():
        file = _resolve_file(path)
        return _load_squad(file) if file.suffix == ".json" else read_json_lines(file)
    if (directory / "qrels").is_dir():
        return _load_beir(directory, split)
    if (directory / "documents").is_dir():
        return _load_conteb(directory, split)
    if (directory / "questions_df.csv").is_file():
        return _load_chroma(directory)
    raise LatechunkError(
        f"{path} has no qrels directory (BEIR), documents directory (ConTEB) or "
        "questions_df.csv (Chroma)"
    )


def _load_squad(file: InputFile) -> Dataset:
    """Each context is a document. Unanswerable questions are skipped."""
    documents: Documents = {}
    queries = []
    with wrap_parse_errors(file.name):
        for article in json.loads(file.read_text())["data"]:
            for paragraph in article["paragraphs"]:
                document_id, text = str(len(documents)), paragraph["context"]
                add_document(documents, document_id, text)
                for question in paragraph["qas"]:
                    if spans := sorted(
                        {_locate_answer(answer, text) for answer in question["answers"]}
                    ):
                        queries.append(
                            Query(
                                str(question["id"]),
                                question["question"],
                                [GoldLabel(document_id, spans)],
                            )
                        )
    return Dataset(file.name, documents, queries)


def _locate_answer(answer: dict[str, Any], text: str) -> Span:
    """Return the occurrence nearest to `answer_start`: published offsets can be inexact."""
    answer_text = answer["text"]
    starts = [match.start() for match in re.finditer(f"(?={re.escape(answer_text)})", text)]
    if not starts:
        raise ValueError(f"the answer {answer_text[:60]!r} is not in its context")
    start = min(starts, key=lambda start: abs(start - answer["answer_start"]))
    return start, start + len(answer_text)


def _select_split(directory: Path, suffix: str, split: str | None) -> list[Path]:
    """Return the files of `split` in `directory`. The default is `test`, or the only split."""
    splits = defaultdict(list)
    for path in sorted(directory.glob(f"*{suffix}")):
        splits[_SHARD_SUFFIX.sub("", path.stem)].append(path)
    if not splits:
        raise LatechunkError(f"{directory} has no *{suffix} file")
    split = split or (next(iter(splits)) if len(splits) == 1 else "test")
    if split not in splits:
        raise LatechunkError(
            f"{directory} has no split {split!r}: set --split to one of {', '.join(splits)}"
        )
    return splits[split]


def _load_beir(directory: Path, split: str | None) -> Dataset:
    qrels_file = _resolve_file(_select_split(directory / "qrels", ".tsv", split)[0])
    documents: Documents = {}
    for source_location, fields in iter_records(_resolve_file(directory / "corpus.jsonl")):
        with wrap_parse_errors(source_location):
            text = "\n".join(filter(None, [fields.get("title"), fields["text"]]))
            add_document(documents, fields["_id"], text)
    gold: dict[str, list[GoldLabel]] = {}
    rows = csv.DictReader(qrels_file.read_text().splitlines(), delimiter="\t")
    for row in rows:
        with wrap_parse_errors(f"{qrels_file.name}, line {rows.line_num}"):
            relevant = gold.setdefault(row["query-id"], [])
            if (grade := int(row["score"])) > 0:
                relevant.append(GoldLabel(row["corpus-id"], grade=grade))
    queries = []
    for source_location, fields in iter_records(_resolve_file(directory / "queries.jsonl")):
        with wrap_parse_errors(source_location):
            if (id := str(fields["_id"])) in gold:
                queries.append(Query(id, fields["text"], gold.pop(id)))
    if gold:
        raise LatechunkError(f"{qrels_file.name} names the query {min(gold)!r}, which is missing")
    return Dataset(str(directory), documents, queries, is_beir=True)


def _load_conteb(directory: Path, split: str | None) -> Dataset:
    """A chunk id has the form `{document_id}_{chunk_index}`."""
    chunks = defaultdict(list)
    documents: Documents = {}
    chunk_locations: dict[str, tuple[str, Span]] = {}
    with wrap_parse_errors(str(directory)):
        for row in _read_parquet_rows(directory / "documents", split):
            document_id, _, index = row["chunk_id"].rpartition("_")
            chunks[document_id].append((int(index), row["chunk_id"], row["chunk"]))
        for document_id, document_chunks in chunks.items():
            _, ids, texts = zip(*sorted(document_chunks), strict=True)
            add_document(documents, document_id, list(texts))
            spans = pairwise([0, *accumulate(map(len, texts))])
            chunk_locations |= {
                id: (document_id, span) for id, span in zip(ids, spans, strict=True)
            }
        queries = []
        for index, row in enumerate(_read_parquet_rows(directory / "queries", split)):
            ids = row.get("chunk_ids") or row["chunk_id"]
            answers = defaultdict(list)
            for document_id, span in (
                chunk_locations[id] for id in ([ids] if isinstance(ids, str) else ids)
            ):
                answers[document_id].append(span)
            queries.append(
                Query(str(index), row["query"], [GoldLabel(*item) for item in answers.items()])
            )
    return Dataset(str(directory), documents, queries)


def _load_chroma(directory: Path) -> Dataset:
    """Load Chroma's set. Its corpora repeat passages, so every copy of an excerpt is an answer."""
    documents: Documents = {}
    corpora = defaultdict(list)
    for path in sorted((directory / "corpora").glob("*.md")):
        text = _resolve_file(path).read_text()
        start_pattern = _DOCUMENT_START_PATTERNS.get(path.stem, r"\A")
        starts = sorted(
            {0, *(match.end() for match in re.finditer(start_pattern, text, re.MULTILINE))}
        )
        for start, end in pairwise([*starts, len(text)]):
            add_document(documents, f"{path.stem}:{start}", text[start:end])
            corpora[path.stem].append((f"{path.stem}:{start}", text[start:end]))
    queries = []
    for index, (source_location, row) in enumerate(
        iter_records(_resolve_file(directory / "questions_df.csv"), "csv", "question")
    ):
        with wrap_parse_errors(source_location):
            excerpts = [
                re.escape(reference["content"]) for reference in json.loads(row["references"])
            ]
            gold = [
                GoldLabel(document_id, spans)
                for document_id, text in corpora[row["corpus_id"]]
                if (
                    spans := [
                        match.span() for excerpt in excerpts for match in re.finditer(excerpt, text)
                    ]
                )
            ]
            queries.append(Query(str(index), row["question"], gold, row["corpus_id"]))
    return Dataset(str(directory), documents, queries)


def _read_parquet_rows(directory: Path, split: str | None) -> list[dict[str, Any]]:
    paths = _select_split(directory, ".parquet", split)
    return [row for path in paths for row in pq.read_table(path).to_pylist()]


def _resolve_file(path: str | Path) -> InputFile:
    if len(files := find_files([str(path)], ()).files) > 1:
        raise LatechunkError(f"{path} matches {len(files)} files, expected 1")
    return files[0]
