"""Literal keys and bytes of each stored format. Renaming a Python identifier must not edit them.

Objects are built with positional arguments, so each key is pinned to its value too.
"""

import json
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import onnx_ir as ir
import pytest

from latechunk import protocol
from latechunk.bundle.canary import write_canary
from latechunk.bundle.cost_model import CostModel
from latechunk.bundle.manifest import Manifest, QuantizationAccuracy
from latechunk.core.requests import EmbeddingParams, ModelInfo
from latechunk.corpus.search import Hit, Passage
from latechunk.corpus.storage import shard
from latechunk.server.config import ServerConfig
from latechunk.text.tokenizer import TextFormat
from latechunk.utils.serialization import (
    Key,
    from_stored,
    get_stored_fields,
    parse_fields,
    to_stored,
)
from latechunk_bench.evaluation.comparison import MetricDifference
from latechunk_bench.evaluation.dataset import Dataset, GoldLabel, Query
from latechunk_bench.evaluation.needle.trials import Trial
from latechunk_bench.evaluation.retrieval import RunConfig
from latechunk_bench.performance.results import BenchmarkResults, LoadPoint, RunInfo, WorkloadResult
from latechunk_export.graph.ops import Heads
from latechunk_export.graph.rope import YarnConfig
from latechunk_export.models import registry

MODEL_INFO = ModelInfo("m", "f", "tanh", [8], 16, 32, "int8", "cpu", "queries", 2, 3)
CAPACITY = protocol.Capacity(64, 0.5, {"queries": 1.5}, 2.5, True)


def test_keys_are_independent_of_field_names():
    @dataclass
    class Inner:
        first: Annotated[int, Key("a")]

    @dataclass
    class Outer:
        second: Annotated[list[Inner], Key("b")]
        third: Annotated[str | None, Key("c")] = None

    assert to_stored(Outer([Inner(1)], "x")) == {"b": [{"a": 1}], "c": "x"}
    assert parse_fields(Outer, {"b": [{"a": 1}]}, "outer") == Outer([Inner(1)])
    with pytest.raises(TypeError, match="inner has the unknown field 'first'"):
        from_stored(Inner, {"first": 1}, "inner")
    with pytest.raises(TypeError, match="inner lacks the field 'a'"):
        from_stored(Inner, {}, "inner")


@pytest.mark.parametrize("annotation", [int, Annotated[int, Key("a")]])
def test_missing_or_duplicate_key_raises(annotation):
    @dataclass
    class Record:
        first: Annotated[int, Key("a")]
        second: annotation

    with pytest.raises(TypeError, match="second must be Annotated with one unique Key"):
        to_stored(Record(1, 2))


def test_manifest_bytes(tmp_path):
    manifest = Manifest(
        *("m", "r", "bert", "cpu", "int8", "f", TextFormat("d", "q", "t", "s", True), "tanh"),
        *(
            [8],
            16,
            32,
            QuantizationAccuracy(0.5, 0.25, ["l"]),
            CostModel(7, [(4, None)]),
            {"model.onnx": "0"},
        ),
        *(2, "a", "queries", True),
    )
    expected = json.loads(
        '{"source": "m", "revision": "r", "family": "bert", "target": "cpu", "precision": "int8", '
        '"fingerprint": "f", "text": {"document_prefix": "d", "query_prefix": "q", '
        '"query_token": "t", "separator": "s", "special_tokens": true}, "head": "tanh", '
        '"dimensions": [8], "window": 16, "max_window": 32, '
        '"accuracy": {"mean_cosine": 0.5, "least_cosine": 0.25, "float_layers": ["l"]}, '
        '"cost": {"linear_weights": 7, "attention": [[4, null]]}, '
        '"checksums": {"model.onnx": "0"}, "layer_repeats": 2, "adapter": "a", '
        '"only_for": "queries", "has_prefix_overrides": true, "format_version": 1}'
    )
    manifest.write(tmp_path)
    assert (tmp_path / "manifest.json").read_text() == json.dumps(expected, indent=2) + "\n"
    assert Manifest.read(tmp_path) == manifest


def test_canary_array_names(tmp_path):
    write_canary(tmp_path / "canary.npz", {"input_ids": np.arange(2)}, np.ones((1, 2)), 0.5)
    with np.load(tmp_path / "canary.npz") as archive:
        assert list(archive) == ["input_ids", "pooled", "min_cosine"]


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        (registry.Bert, "heads token_types first_position"),
        (registry.XlmRoberta, "heads token_types first_position"),
        (registry.JinaV3, "heads token_types theta adapters adapter rank strength"),
        (registry.Ministral3, "heads theta yarn query_growth"),
        (registry.ModernBert, "heads reach thetas"),
        (registry.Qwen3, "heads theta"),
        (
            registry.Qwen35,
            "attention_heads rotary_size rotary_theta delta_heads delta_value_size "
            "convolution_taps",
        ),
    ],
)
def test_fingerprint_keys(architecture, expected):
    """`test_fingerprints.py` pins the digests. This test names the key that changed."""
    common = "text dimensions window max_window hidden vocabulary layer_types intermediate epsilon"
    assert " ".join(get_stored_fields(architecture)) == f"{common} {expected}"


def test_description_bytes():
    tensors = protocol.encode_description(MODEL_INFO, CAPACITY)
    assert tensors["info"].tolist() == [
        b'{"name": "m", "fingerprint": "f", "head": "tanh", "dimensions": [8], "window": 16, '
        b'"max_window": 32, "precision": "int8", "device": "cpu", "only_for": "queries", '
        b'"pooling_version": 2, "chunking_version": 3, "long_window": 32, "batch_tokens": 64, '
        b'"token_seconds": 0.5, "wait_seconds": {"queries": 1.5}, "drain_seconds": 2.5, '
        b'"queries_only": true}'
    ]
    assert protocol.decode_description(tensors) == (MODEL_INFO, CAPACITY)


def test_request_parameters():
    assert json.dumps(to_stored(EmbeddingParams("queries", 8, 16, "paragraph", 5, "none"))) == (
        '{"task": "queries", "dimensions": 8, "window": 16, "chunk_size": "paragraph", '
        '"max_chunks": 5, "prefix": "none"}'
    )


def test_parquet_header_bytes():
    schema = shard.create_schema(
        shard.IndexConfig("f", 8, "int8", 16, 4), shard.Origin("m", "s"), "n"
    )
    assert schema.names == ["document", "chunk", "start", "end", "text", "vector"]
    assert schema.metadata == {
        b"latechunk": b'{"format_version": 2, "settings": {"fingerprint": "f", "dimensions": 8, '
        b'"dtype": "int8", "window": 16, "chunk_size": 4}, '
        b'"origin": {"model": "m", "server": "s"}, "model_name": "n"}'
    }


def test_server_parameters_and_environment_variables(monkeypatch):
    config = ServerConfig(["cuda:0", "cuda:1"], 2, 64, 1.5, True, 3)
    parameters = {
        "devices": "cuda:0,cuda:1",
        "threads": "2",
        "token_budget": "64",
        "queue_seconds": "1.5",
        "queries_only": "true",
        "max_restarts": "3",
    }
    environment = {f"LATECHUNK_{key.upper()}": text for key, text in parameters.items()}
    assert config.to_parameters() == parameters
    assert config.to_environment() == environment
    assert ServerConfig.from_parameters(parameters) == config
    for name, text in environment.items():
        monkeypatch.setenv(name, text)
    assert ServerConfig.from_parameters({}) == config


def test_benchmark_results_bytes(tmp_path):
    row = WorkloadResult("w", "c", 1, 2, 3, [0.5], {"p50": 1.5}, 4, 5, 0.25, 2.5, "n", "l")
    point = LoadPoint("w", 1, 0.5, 2, 3, 1.5, 2.5, {"p50": 3.5}, 4, {"p99": 4.5})
    results = BenchmarkResults(
        {"a": 1}, {"b": 2}, {"c": 3}, {"d": 4}, [row], [point], {"e": {}}, {"f": 5}
    )
    expected = json.loads(
        '{"machine": {"a": 1}, "model": {"b": 2}, "rates": {"c": 3}, "load_seconds": {"d": 4}, '
        '"rows": [{"workload": "w", "contender": "c", "tokens": 1, "chunks": 2, "documents": 3, '
        '"seconds": [0.5], "latency": {"p50": 1.5}, "peak_bytes": 4, "gpu_bytes": 5, '
        '"cosine": 0.25, "limit_seconds": 2.5, "note": "n", "failure_log": "l"}], '
        '"load": [{"workload": "w", "clients": 1, "rate": 0.5, "requests": 2, "errors": 3, '
        '"requests_per_second": 1.5, "tokens_per_second": 2.5, "latency": {"p50": 3.5}, '
        '"refusals": 4, "refusal_latency": {"p99": 4.5}}], '
        '"profile": {"e": {}}, "findings": {"f": 5}}'
    )
    (tmp_path / "released.json").write_text(json.dumps(expected))
    assert BenchmarkResults.read(tmp_path / "released.json") == results

    row.sample_count, point.implementation = 6, "c"
    results.run = RunInfo("d", "c", {"w": "x"}, {"c": {"s": 1}}, True, 2, 3, 4, ["w"])
    expected["rows"][0]["samples"], expected["load"][0]["contender"] = 6, "c"
    expected["run"] = json.loads(
        '{"date": "d", "command": "c", "workloads": {"w": "x"}, "settings": {"c": {"s": 1}}, '
        '"client_only": true, "max_p99_ms": 2, "corpus_tokens": 3, "deadline_hours": 4, '
        '"warnings": ["w"]}'
    )
    results.write(tmp_path / "run.json")
    assert (tmp_path / "run.json").read_text() == json.dumps(expected, indent=1) + "\n"
    assert BenchmarkResults.read(tmp_path / "run.json") == results


def test_dataset_bytes(tmp_path):
    query = Query("q", "why", [GoldLabel("d", [(0, 1)], [[[(1, 2)]]], 2)], "k", [])
    Dataset("set", {"d": "abc"}, [query]).write(tmp_path / "set.jsonl")
    assert (tmp_path / "set.jsonl").read_text() == (
        '{"id": "d", "text": "abc"}\n'
        '{"id": "q", "query": "why", "gold": [{"document": "d", "answers": [[0, 1]], '
        '"evidence": [[[[1, 2]]]], "grade": 2}], "kind": "k", "decoys": []}\n'
    )


@pytest.mark.parametrize(
    ("instance", "expected"),
    [
        (Heads(1, 2, 3), '{"query": 1, "value": 2, "size": 3}'),
        (
            YarnConfig(1, 2, 3, 4, 5),
            '{"factor": 1, "reach": 2, "fast_turns": 3, "slow_turns": 4, "growth": 5}',
        ),
        (
            Hit("d", 0.5, Passage(1, 2, 3, "t", 0.25), []),
            '{"document": "d", "score": 0.5, "best": {"chunk": 1, "start": 2, "end": 3, '
            '"text": "t", "score": 0.25, "page_number": null}, "supporting": [], "metadata": {}}',
        ),
        (
            RunConfig("c", 1, 2, 3, "int8"),
            '{"condition": "c", "window": 1, "chunk_size": 2, "dimensions": 3, "dtype": "int8"}',
        ),
        (
            MetricDifference("m", 1, 2, 3, 4),
            '{"metric": "m", "model": 1, "baseline": 2, "low": 3, "high": 4}',
        ),
        (
            Trial("c", 1, 2, "k", "f", 3, 4, 5, 6),
            '{"condition": "c", "expansion": 1, "length": 2, "category": "k", "form": "f", '
            '"position": 3, "score": 4, "control": 5, "alone": 6}',
        ),
    ],
    ids=lambda value: "" if isinstance(value, str) else type(value).__name__,
)
def test_record_json(instance, expected):
    assert json.dumps(to_stored(instance)) == expected


def test_onnx_names(models):
    graphs = [
        ir.load(models.get_bundle(shape, precision, "cuda-w8a8") / "model.onnx").graph
        for shape, precision in [("tiny", "float"), ("modernbert-tiny", "int8")]
    ]
    for graph in graphs:
        assert [v.name for v in graph.inputs] == ["input_ids", "sequence_offsets", "chunk_spans"]
        assert [v.name for v in graph.outputs] == ["vectors", "pooled"]
    nodes = [node for graph in graphs for node in graph]
    assert {scope for node in nodes for scope in node.name.split("/")[1:-1]} == {
        *("add", "attention", "causal_convolution", "embed", "gate", "gated_delta_rule"),
        *("head", "linear", "mlp", "norm", "pool", "rotary"),
    }
    assert {f"{node.op_type}.{name}" for node in nodes for name in node.attributes} == {
        *("Attention.size", "Attention.reach", "Gate.activation", "GatedDeltaRule.size"),
        *("Head.head", "Int8Linear.widths", "Norm.kind", "Norm.epsilon", "Rotary.heads"),
    }
