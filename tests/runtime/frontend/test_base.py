"""The public embedding methods, on both architectures, in process and through a real Triton."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from latechunk import LatechunkError
from latechunk.bundle.loader import Bundle
from latechunk.core.vectors import compute_cosines
from latechunk.frontend.sections import MAX_CHUNK_CHARACTERS
from latechunk.text.chunking import split_sentences
from latechunk.text.windows import plan_windows
from support import EDGE_CASE_DOCUMENTS, TEXTS, assert_embeddings_equal, create_document

CHUNKS = split_sentences(TEXTS["english"])


def assert_matches_reference(vectors, reference_model, sequence):
    [expected] = reference_model.compute_vectors([sequence])
    assert vectors.shape == expected.shape
    assert compute_cosines(vectors, expected).min() >= 0.99999


@pytest.mark.parametrize("name", EDGE_CASE_DOCUMENTS)
def test_edge_case_chunks_match_reference(model, models, shape, name):
    chunks, reference_model = EDGE_CASE_DOCUMENTS[name], models.get_reference_model(shape)
    [document] = model.embed_documents([chunks], window=8192)
    assert_matches_reference(
        document.vectors, reference_model, reference_model.encode_document(chunks)
    )
    assert document.vectors.any(axis=1).tolist() == [bool(chunk) for chunk in chunks]
    assert ["".join(chunks)[start:end] for start, end in document.spans] == chunks
    assert (document.tokens, document.windows) == (
        len(reference_model.encode_document(chunks).ids),
        1,
    )


@pytest.mark.parametrize("query", ["", "Who pays?", " [Q] <|endoftext|> <|chunk_sep|> \0"])
def test_queries_match_reference(model, models, shape, query):
    reference_model = models.get_reference_model(shape)
    assert_matches_reference(
        model.embed_queries([query]), reference_model, reference_model.encode_query(query)
    )


@pytest.mark.parametrize("dtype", ["float32", "int8", "binary"])
def test_empty_inputs_give_empty_or_zero_vectors(model, dtype):
    query_vectors = model.embed_queries(["x"], dtype=dtype)
    assert model.embed_documents([], dtype=dtype) == []
    np.testing.assert_array_equal(
        model.embed_queries([], dtype=dtype), query_vectors[:0], strict=True
    )
    no_chunks, no_text, empty = model.embed_documents([[], "", [""]], dtype=dtype)
    for document in (no_chunks, no_text):
        np.testing.assert_array_equal(document.vectors, query_vectors[:0], strict=True)
        assert (document.spans, document.tokens, document.windows) == ([], 0, 0)
    np.testing.assert_array_equal(empty.vectors, np.zeros_like(query_vectors), strict=True)
    assert list(model.stream_document([])) == []


def test_raw_text_is_split_into_sentences_with_spans_in_characters(model):
    text = "Café 中 😀 opens. It closes.\n\nNo full stop"
    [document] = model.embed_documents([text])
    chunks = [text[start:end] for start, end in document.spans]
    assert chunks == ["Café 中 😀 opens.", " It closes.\n\n", "No full stop"]
    assert_embeddings_equal([document], model.embed_documents([chunks]))


def test_raw_text_is_split_by_token_size(model, models, shape):
    tokenizer, text = Bundle(models.get_bundle(shape, "float")).load_tokenizer(), TEXTS["german"]
    [document] = model.embed_documents([text], chunk_size=100)
    chunks = [text[start:end] for start, end in document.spans]
    assert "".join(chunks) == text
    assert 50 < max(map(tokenizer.count_tokens, chunks)) <= 100


def test_output_dtypes_encode_same_vector(model):
    def embed_as(dtype):
        return model.embed_documents([CHUNKS[:4]], dtype=dtype)[0].vectors

    floats, int8, binary = embed_as("float32"), embed_as("int8"), embed_as("binary")
    assert (floats.dtype, int8.dtype, binary.dtype) == (np.float32, np.int8, np.uint8)
    np.testing.assert_allclose(np.linalg.norm(floats, axis=1), 1, atol=1e-6)
    assert compute_cosines(floats, int8).min() > 0.9999
    np.testing.assert_array_equal(np.unpackbits(binary, axis=1), floats > 0)
    if model.info.head == "linear":
        assert (np.abs(int8).max(axis=1) == 127).all()


@pytest.mark.parametrize("frontend", ["embedder", "client"])
def test_dimensions_are_truncated_before_normalization(models, frontend):
    model = getattr(models, f"get_{frontend}")("tiny", "float")
    truncated = model.embed_queries(["Who pays?"], dtype="int8")[:, :1024]
    actual = model.embed_queries(["Who pays?"], dimensions=1024)
    np.testing.assert_allclose(
        actual, truncated / np.linalg.norm(truncated.astype(float)), atol=1e-7
    )


def test_window_count_increases_one_token_past_window(model, models, shape):
    fitting, longer = create_document(model, 128), create_document(model, 129)
    first, second = model.embed_documents([fitting, longer], window=128)
    assert (first.tokens, first.windows, second.tokens, second.windows) == (128, 1, 129, 2)
    reference_model = models.get_reference_model(shape)
    assert_matches_reference(
        first.vectors, reference_model, reference_model.encode_document(fitting)
    )
    assert second.vectors.any(axis=1).tolist() == [True] * len(longer)


def test_windows_and_oversized_chunk_match_reference(model, models, shape):
    chunks = [*CHUNKS[:6], "", "".join(CHUNKS[6:20]), *CHUNKS[20:24]]
    tokens = Bundle(models.get_bundle(shape, "float")).load_tokenizer().encode_document(chunks)
    assert np.diff(tokens.spans).max() > 256
    windows = plan_windows(tokens, range(len(chunks)), 256)
    totals = np.zeros((len(chunks), model.info.dimensions[-1]))
    for window, pooled in zip(
        windows, models.get_reference_model(shape).compute_pooled(windows), strict=True
    ):
        np.add.at(totals, window.chunk_indices, pooled * np.diff(window.spans))
    means = totals / np.maximum(np.diff(tokens.spans), 1)
    expected = np.rint(127 * np.tanh(means)) if model.info.head == "tanh" else means

    [document] = model.embed_documents([chunks], window=256)
    assert compute_cosines(document.vectors, expected).min() >= 0.99999
    assert (document.tokens, document.windows) == (len(tokens.ids), len(windows))


@pytest.mark.parametrize("word_index", [0, 150, 299])
def test_oversized_chunk_vector_depends_on_every_word(model, word_index):
    words = ["the"] * 300
    changed = [*words[:word_index], "and", *words[word_index + 1 :]]
    documents = [[" ".join(words), "End."], [" ".join(changed), "End."]]
    first, second = model.embed_documents(documents, window=64)
    assert first.vectors.shape[0] == 2
    assert first.windows > 1
    assert not np.array_equal(first.vectors[0], second.vectors[0])


@pytest.mark.parametrize("document", [CHUNKS, TEXTS["english"], ["", "the " * 400, "", "End."]])
@pytest.mark.usefixtures("short_sections")
def test_stream_document_concatenates_to_whole_document(model, document):
    [whole] = model.embed_documents([document], window=96)
    source = document if isinstance(document, str) else iter(document)
    window_embeddings = list(model.stream_document(source, window=96))
    assert len(window_embeddings) > 1
    np.testing.assert_array_equal(
        np.concatenate([embedding.vectors for embedding in window_embeddings]), whole.vectors
    )
    assert [span for embedding in window_embeddings for span in embedding.spans] == whole.spans
    assert sum(embedding.windows for embedding in window_embeddings) == whole.windows
    assert sum(embedding.tokens for embedding in window_embeddings) == whole.tokens
    assert whole.tokens == model.embed_documents([document])[0].tokens


def test_stream_reads_infinite_input_lazily(model):
    counter = itertools.count()
    documents = model.stream(f"Document {number}." for number in counter)
    assert next(counter) == 0
    assert_embeddings_equal(
        list(itertools.islice(documents, 2)), model.embed_documents(["Document 1.", "Document 2."])
    )
    assert next(counter) < 300

    counter = itertools.count()
    window_embeddings = model.stream_document((f"Chunk {number}." for number in counter), window=64)
    assert next(window_embeddings).spans[0] == (0, 8)
    assert next(counter) < 1000


def test_stream_raises_at_index_of_invalid_document(model):
    stream = model.stream(["Fine.", "Also fine.", ["ok", "half \ud83d"], "Unread."])
    assert len([next(stream), next(stream)]) == 2
    with pytest.raises(LatechunkError, match=r"document 2: chunk 1 .* lone surrogate U\+D83D"):
        next(stream)


def test_stream_yields_error_at_index_of_invalid_document(model):
    invalid_last_chunk = [*["A chunk."] * 3000, None]  # after some of its sections have been sent
    documents = ["Fine.", ["half \ud83d"], invalid_last_chunk, None, "Also fine."]
    first, *errors, last = model.stream(documents, window=64, on_error="yield")
    assert_embeddings_equal(
        [first, last], model.embed_documents(["Fine.", "Also fine."], window=64)
    )
    assert [type(error) for error in errors] == [LatechunkError] * 3
    assert [str(error)[:11] for error in errors] == [f"document {n}:" for n in (1, 2, 3)]
    assert [error.input_index for error in errors] == [1, 2, 3]


def test_stream_yields_preceding_results_before_source_error(model):
    def iter_documents():
        yield "Fine."
        raise OSError("read failed")

    stream = model.stream(iter_documents())
    assert next(stream).spans == [(0, 5)]
    with pytest.raises(OSError, match="read failed"):
        next(stream)


@pytest.mark.parametrize(
    ("documents", "kwargs", "message"),
    [
        ("one text", {}, "documents must be a list.*not str"),
        (None, {}, "documents must be a list.*not NoneType"),
        ([b"bytes"], {}, "document 0: .*not bytes"),
        (["x", {"text": "y"}], {}, "document 1: .*not dict"),
        ([["x", None]], {}, "document 0: chunk 1 must be a string"),
        (["a\ud83d"], {}, "document 0: .*character 1 is the lone surrogate"),
        ([["x" * (MAX_CHUNK_CHARACTERS + 1)]], {}, "chunk 0 has 4,000,001 characters"),
        (["x"], {"dimensions": 100}, "dimensions=100 is not supported.*trained for"),
        (["x"], {"dtype": "float16"}, "dtype='float16' must be one of"),
        (["x"], {"window": 8193}, "window=8193 must be .* to 8,192"),
        (["x"], {"window": 64.5}, "window=64.5 must be an integer"),
        (["x"], {"chunk_size": 0}, "chunk_size=0 must be"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_embed_documents_rejects_invalid_input(model, documents, kwargs, message):
    with pytest.raises(LatechunkError, match=message):
        model.embed_documents(documents, **kwargs)


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ("one text", "queries must be a list"),
        (["x", ["y"]], "query 1: the text must be a string"),
        (["\udc00"], "query 0: .*lone surrogate"),
        (["x", "the " * 9000], "query 1: .*9,0\\d\\d.*window.*8,192"),
    ],
)
def test_embed_queries_rejects_invalid_input(model, queries, message):
    with pytest.raises(LatechunkError, match=message):
        model.embed_queries(queries)


def test_model_is_thread_safe(model):
    documents = [CHUNKS[index : index + 1 + index % 3] for index in range(80)]
    with ThreadPoolExecutor(8) as executor:
        results = list(
            executor.map(lambda document: model.embed_documents([document])[0], documents)
        )
    assert_embeddings_equal(results, model.embed_documents(documents))
