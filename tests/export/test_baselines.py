"""The architectures that the 9B is compared with."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from sentence_transformers import SentenceTransformer

from cuda_reference import run_cuda_graph
from latechunk import Client, Embedder, LatechunkError
from latechunk.bundle.loader import Bundle
from latechunk.core.batch import TokenSequence, pack_sequences
from latechunk.core.vectors import compute_cosines
from latechunk.engines import load_engines
from latechunk.text.chunking import split_sentences
from latechunk_bench.reference.model import ReferenceModel
from latechunk_cli import main
from latechunk_export import export
from latechunk_export.checkpoint import Checkpoint
from support import EDGE_CASE_DOCUMENTS, TEXTS, create_random_sequence, run_graph, start_server

BASELINES = ["qwen3-tiny", "nemotron-tiny", "bert-tiny", "xlm-roberta-tiny", "jina-tiny"]


def run_target(bundle, target, sequences):
    if target == "cuda-w8a8":
        [engine] = load_engines(Bundle(bundle), "cpu", None)
        return engine.run(pack_sequences(sequences))
    return {"cpu": run_graph, "cuda": run_cuda_graph}[target](bundle, sequences)


@pytest.mark.parametrize("shape", BASELINES)
@pytest.mark.parametrize("precision", ["float", pytest.param("int8", marks=pytest.mark.thorough)])
def test_all_targets_match_transformers(models, shape, precision):
    """Nemotron's query scaling starts at position 512 in this stand-in."""
    lengths = [1, 70, 512 if "bert" in shape else 1100]
    # XLM-RoBERTa assigns no position to its padding id, which no text produces.
    sequences = [TokenSequence(s.ids + 2, s.spans) for s in map(create_random_sequence, lengths)]
    expected = np.concatenate(models.get_reference_model(shape).compute_pooled(sequences))
    for target in ("cpu", "cuda", "cuda-w8a8"):
        cosines = compute_cosines(
            run_target(models.get_bundle(shape, precision, target), target, sequences).pooled,
            expected,
        )
        assert cosines.min() >= 0.99999 if precision == "float" else cosines.mean() >= 0.999, target


def test_qwen3_tokenizer_joins_chunks_with_separator_id(models):
    chunks = ["The kiln is hot.", " It cools.", "", "42 pots"]
    published_tokenizer = tokenizers.Tokenizer.from_file(
        str(models.get_checkpoint("qwen3-tiny") / "tokenizer.json")
    )
    ids = published_tokenizer.encode("<|endoftext|>".join(chunks)).ids
    sequence = (
        Bundle(models.get_bundle("qwen3-tiny", "float")).load_tokenizer().encode_document(chunks)
    )
    assert sequence.ids.tolist() == ids
    assert [ids[start:end] for start, end in sequence.spans] == [
        published_tokenizer.encode(chunk).ids for chunk in chunks
    ]


def test_jina_retrieval_adapters_share_fingerprint_and_reject_other_task(models, tmp_path, capsys):
    checkpoint, index = str(models.get_checkpoint("jina-tiny")), str(tmp_path / "index")
    passage, query = (str(tmp_path / task) for task in ("passage", "query"))
    assert main(["export", checkpoint, "-o", query]) == 1
    assert "needs --adapter, as one of: retrieval.query" in capsys.readouterr().err
    for task, bundle in {"passage": passage, "query": query}.items():
        export(checkpoint, bundle, precision="float", adapter=f"retrieval.{task}", progress=False)
        assert main(["verify", bundle]) == 0
    (tmp_path / "a.txt").write_text("The kiln is hot.")
    assert main(["embed", str(tmp_path / "a.txt"), "-o", index, "--model", passage]) == 0
    assert main(["search", index, "kiln", "--model", query]) == 0
    for other in (passage, models.get_bundle("jina-tiny", "float")):
        assert main(["search", index, "kiln", "--model", str(other)]) == 1
    errors = capsys.readouterr().err
    assert "embeds only documents" in errors
    assert "was made with the vector space" in errors
    with start_server(query) as server, Client(server.address) as client:
        assert client.embed_queries(["kiln"]).shape == (1, 128)
        with pytest.raises(LatechunkError, match="embeds only queries"):
            client.embed_documents(["kiln"])


@pytest.mark.parametrize(
    ("shape", "file", "change"),
    [
        ("bert-tiny", "1_Pooling/config.json", {"pooling_mode_cls_token": True}),
        ("bert-tiny", "modules.json", None),
        ("nemotron-tiny", "config.json", {"is_causal": True}),
        ("modernbert-tiny", "config.json", {"architectures": ["ModernBertForMaskedLM"]}),
    ],
)
def test_export_rejects_model_without_mean_pooling(models, tmp_path, shape, file, change):
    path = shutil.copytree(models.get_checkpoint(shape), tmp_path / "model") / file
    if change:
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    else:
        path.unlink()
    with pytest.raises(LatechunkError, match="trained with mean pooling over all tokens"):
        export(tmp_path / "model", tmp_path / "bundle")


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("intfloat/e5-small-v2", "query: "),
        pytest.param(
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            "",
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_real_checkpoint_matches_reference_model(tmp_path, name, prefix):
    reference_model = ReferenceModel(Checkpoint(name))
    documents = [
        *EDGE_CASE_DOCUMENTS.values(),
        ["\n"],
        *(split_sentences(text)[:4] for text in TEXTS.values()),
    ]
    documents = [
        chunks for chunks in documents if len(reference_model.encode_document(chunks).ids) <= 512
    ]
    queries = ["What is the rent?", "Wie hoch ist die Miete?", "灯塔在哪里", ""]
    expected = reference_model.compute_pooled(
        [reference_model.encode_document(chunks) for chunks in documents]
    )
    expected.append(SentenceTransformer(name, device="cpu").encode([prefix + q for q in queries]))
    for precision in ("float", "int8"):
        export(name, tmp_path / precision, precision=precision, progress=False)
        with Embedder(tmp_path / precision) as model:
            vectors = [result.vectors for result in model.embed_documents(documents, window=512)]
            vectors.append(model.embed_queries(queries))
            [long_document] = model.embed_documents([TEXTS["english"]], chunk_size=64)
        cosines = compute_cosines(np.concatenate(vectors), np.concatenate(expected))
        assert cosines.min() >= 0.99999 if precision == "float" else cosines.mean() >= 0.999
        assert long_document.windows > 1
        assert long_document.vectors.any(axis=1).all()
