"""The dataset loaders, the synthetic dataset and the needles."""

import json
import re
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from latechunk import LatechunkError
from latechunk_bench.evaluation.dataset import GoldLabel
from latechunk_bench.evaluation.loaders import load_dataset
from latechunk_bench.evaluation.needle.haystacks import (
    HaystackGenerator,
    insert_needle,
    load_needles,
)
from latechunk_bench.evaluation.synthetic.generator import generate_dataset
from support import ROOT, TEXTS


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def get_span_texts(dataset, gold, spans):
    return [
        dataset.get_text(dataset.document_indices[gold.document])[start:end] for start, end in spans
    ]


def test_squad_answers_move_to_their_nearest_occurrence(tmp_path):
    questions = [
        {"id": 1, "question": "?", "answers": [{"text": "red", "answer_start": 9}]},
        {"id": 2, "question": "?", "answers": []},
    ]
    content = {"data": [{"paragraphs": [{"context": "red and red", "qas": questions}]}]}
    [query] = load_dataset(write_lines(tmp_path / "a.json", content)).queries
    assert query.gold == [GoldLabel("0", [(8, 11)])]


@pytest.mark.parametrize(
    ("name", "query_count", "document_counts"),
    [("covid-qa.json.gz", 1380, {"": 98}), ("chunking-eval", 472, {"pubmed": 15, "wiki": 17})],
)
def test_public_dataset_loads_completely(name, query_count, document_counts):
    if not (path := ROOT.parent / "shared/data" / name).exists():
        pytest.skip(f"{name} is not in ../shared/data")
    dataset = load_dataset(str(path))
    assert len(dataset.queries) == query_count
    assert {
        prefix: sum(id.startswith(prefix) for id in dataset.document_indices)
        for prefix in document_counts
    } == document_counts


def test_beir_loader_reads_split_and_rejects_invalid_ones(tmp_path):
    write_lines(
        tmp_path / "corpus.jsonl",
        {"_id": "a", "title": "T", "text": "x"},
        {"_id": "b", "text": "y"},
    )
    write_lines(tmp_path / "queries.jsonl", {"_id": "1", "text": "?"}, {"_id": "2", "text": "!"})
    (tmp_path / "qrels").mkdir()
    (tmp_path / "qrels/dev.tsv").write_text("query-id\tcorpus-id\tscore\n1\ta\t2\n1\tb\t0\n")
    dataset = load_dataset(str(tmp_path), "dev")
    assert sorted(dataset.contents) == ["T\nx", "y"]
    assert [query.gold for query in dataset.queries] == [[GoldLabel("a", grade=2)]]

    (tmp_path / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\n1\tz\t1\n")
    with pytest.raises(LatechunkError, match="no split 'test': set --split to one of dev, train"):
        load_dataset(str(tmp_path))
    with pytest.raises(LatechunkError, match="no relevant corpus-id in qrels"):
        load_dataset(str(tmp_path), "train")


def test_conteb_loader_selects_split(tmp_path):
    def write_shard(stem, chunk_id):
        row = {"chunk_id": chunk_id, "chunk": "Text.", "query": "?"}
        for name in ("documents", "queries"):
            (tmp_path / name).mkdir(exist_ok=True)
            pq.write_table(pa.Table.from_pylist([row]), tmp_path / name / f"{stem}.parquet")

    write_shard("train-00000-of-00002", "a_0")
    write_shard("train-00001-of-00002", "b_0")
    assert set(load_dataset(str(tmp_path)).document_indices) == {"a", "b"}
    write_shard("test_hard", "c_0")
    with pytest.raises(LatechunkError, match="set --split to one of test_hard, train"):
        load_dataset(str(tmp_path))
    assert set(load_dataset(str(tmp_path), "test_hard").document_indices) == {"c"}


@pytest.mark.parametrize("gold", [{"chunk_id": "a_b_10"}, {"chunk_ids": ["a_b_10"]}])
def test_conteb_loader_orders_chunks_numerically(tmp_path, gold):
    chunks = [{"chunk_id": f"a_b_{n}", "chunk": f"Chunk {n}."} for n in (10, 2)]
    for name, rows in {"documents": chunks, "queries": [{"query": "?"} | gold]}.items():
        (tmp_path / name).mkdir()
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name / "test-00000-of-00001.parquet")
    dataset = load_dataset(str(tmp_path))
    assert dataset.contents == [["Chunk 2.", "Chunk 10."]]
    assert dataset.queries[0].gold == [GoldLabel("a_b", [(8, 17)])]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"id": "a", "text": "again"}, "line 2, has an invalid format: the id 'a' is a duplicate"),
        ({"id": "b"}, "line 2, lacks 'text'"),
        ({"id": 1, "query": "?"}, "the query '1' has no gold document"),
        ({"id": 1, "query": "?", "gold": [{"document": "z"}]}, "'z', which is missing"),
        ({"id": 1, "query": "?", "gold": [{"document": "a", "answer": []}]}, "'answer'"),
        ({"id": 1, "query": "?", "gold": [{"document": "a", "answers": [[2, 9]]}]}, "outside"),
        ({"id": 1, "query": "?", "gold": [{"document": "a", "grade": 0}]}, "grade=0"),
        ({"id": 1, "query": "?", "gold": [{"document": "a", "evidence": [[]]}]}, "empty list"),
    ],
)
def test_loader_reports_invalid_record(tmp_path, record, message):
    with pytest.raises(LatechunkError, match=message):
        load_dataset(write_lines(tmp_path / "a.jsonl", {"id": "a", "text": "Text."}, record))


def test_synthetic_dataset_is_deterministic_and_correctly_labeled(tmp_path):
    dataset = generate_dataset()
    dataset.write(tmp_path / "a.jsonl")
    reloaded = load_dataset(str(tmp_path / "a.jsonl"))
    assert (reloaded.contents, reloaded.queries) == (generate_dataset().contents, dataset.queries)
    assert generate_dataset(seed=1).contents != dataset.contents
    assert len({query.kind for query in dataset.queries}) == 12
    all_queries = generate_dataset(group_count=144, padding=1).queries
    assert len({query.query for query in all_queries}) == len(all_queries)
    for query in dataset.queries:
        labels = [*query.gold, *query.decoys]
        answers = [text for gold in labels for text in get_span_texts(dataset, gold, gold.answers)]
        assert len(set(answers)) == 4
        assert len({re.sub(r"\$[\d,]+", "", answer) for answer in answers}) == 1
        [gold] = query.gold
        [title] = get_span_texts(dataset, gold, gold.evidence[1][0])
        assert query.query.endswith(f"{title.removeprefix('# The')}?")
        if query.kind == "list order":
            [order] = get_span_texts(dataset, gold, gold.evidence[0][0])
            assert f"at {order.split(', ')[1]} in" in query.query


def test_needles_share_no_keyword_with_their_questions():
    def extract_keywords(text):
        return {word[:5] for word in re.findall(r"\w+", text.lower())} - {"has", "to"}

    assert len(load_needles()) >= 20
    for needle in load_needles():
        for form, text in needle.forms.items():
            assert bool(extract_keywords(text) & extract_keywords(needle.question)) == (
                form == "literal"
            ), text
        assert len(needle.related) >= 250


def test_haystack_has_requested_length_and_needle_position():
    generator = HaystackGenerator(
        [TEXTS["english"]], lambda texts: [len(text.split()) for text in texts]
    )
    haystack = generator.generate_haystack(1000, Random(0))
    assert 990 <= sum(count for _, count in haystack) <= 1000
    for position in (0, 0.3, 1):
        words = " ".join(insert_needle(haystack, "NEEDLE", position)).split()
        assert words.index("NEEDLE") / len(words) == pytest.approx(position, abs=0.03)
