import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context

import pytest
from langchain_core.documents import Document
from langchain_core.indexing import InMemoryRecordManager
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests.integration_tests import EmbeddingsIntegrationTests
from langchain_tests.unit_tests import EmbeddingsUnitTests
from langchain_text_splitters import RecursiveCharacterTextSplitter

from latechunk import LatechunkError
from latechunk.integrations import MissingContextWarning
from latechunk.integrations.langchain import LatechunkEmbeddings
from support import TEXTS

LEASES = {
    "bakery": ["The tenant is a bakery.", "Rent is due.", "Signed.", "Rent is due."],
    "clinic": ["The tenant is a clinic.", "Rent is due.", "Signed."],
}


def create_chunks(documents):
    return [
        Document(text, metadata={"source": source})
        for source, texts in documents.items()
        for text in texts
    ]


def get_stored_rows(store):
    return sorted((row["text"], row["vector"]) for row in store.store.values())


class BatchingStore(InMemoryVectorStore):
    """Embeds batches of two chunks, in reverse order."""

    def add_documents(self, documents, ids=None, **kwargs):
        ids = ids or [None] * len(documents)
        batches = [slice(start, start + 2) for start in range(0, len(documents), 2)]
        add_batch = super().add_documents
        stored_ids = [add_batch(documents[batch], ids[batch]) for batch in reversed(batches)]
        return [stored_id for batch in reversed(stored_ids) for stored_id in batch]


class StandardTestParams:
    embeddings_class = LatechunkEmbeddings

    @pytest.fixture(autouse=True)
    def set_model(self, client):
        self.client = client

    @property
    def embedding_model_params(self):
        return {"model": self.client}


class TestStandardUnit(StandardTestParams, EmbeddingsUnitTests):
    pass


@pytest.mark.anyio
@pytest.mark.filterwarnings("ignore::latechunk.integrations.MissingContextWarning")
class TestStandardIntegration(StandardTestParams, EmbeddingsIntegrationTests):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"


def test_interleaved_overlapping_chunks_match_client(
    models, shape, any_model, call_method, embed_expected
):
    splitter = RecursiveCharacterTextSplitter(chunk_size=80, chunk_overlap=30)
    documents = {name: splitter.split_text(TEXTS[name][:250]) for name in ("english", "chinese")}
    chunks = create_chunks(documents)
    positions = [position for texts in documents.values() for position in range(len(texts))]
    order = sorted(range(len(chunks)), key=positions.__getitem__)
    client = models.get_client(shape, "float")
    dimensions = client.info.dimensions[0]
    expected = embed_expected(documents.values(), client, window=96, dimensions=dimensions)

    embeddings = LatechunkEmbeddings(any_model, window=96, dimensions=dimensions)
    actual = call_method(embeddings, "embed_chunks", (chunks[index] for index in order))
    assert actual == [expected[index] for index in order]
    [query] = client.embed_queries(["Who pays?"], dimensions=dimensions).tolist()
    assert call_method(embeddings, "embed_query", "Who pays?") == query


def test_texts_without_source_are_embedded_alone(client, call_method, embed_expected):
    texts = LEASES["clinic"]
    with pytest.warns(MissingContextWarning, match=r"add_documents\(store, chunks\)"):
        actual = call_method(LatechunkEmbeddings(client), "embed_documents", texts)
    assert actual == embed_expected([[text] for text in texts])


@pytest.mark.parametrize(
    ("metadata", "source_keys", "is_one_document"),
    [
        ([{"source": "a.pdf", "page": page} for page in (0, 1)], None, True),
        ([{"source": "a.csv", "row": row} for row in (0, 1)], None, False),
        ([{"source": "a.json", "seq_num": number} for number in (1, 2)], None, False),
        ([{"source": "a.csv", "row": row} for row in (0, 1)], "source", True),
        ([{"source": "a", "tenant": tenant} for tenant in "xy"], ["tenant", "source"], False),
        ([{"id": 0}, {"id": 0}], "id", True),
        ([{"id": 1}, {"id": "1"}], "id", False),
        ([{"path": ["a", "b"]}, {"path": ["a", "b"]}], "path", True),
    ],
)
def test_metadata_identifies_document(
    client, embed_expected, metadata, source_keys, is_one_document
):
    texts = LEASES["bakery"][:2]
    chunks = [Document(text, metadata=fields) for text, fields in zip(texts, metadata, strict=True)]
    expected = embed_expected([texts] if is_one_document else [[text] for text in texts])
    assert LatechunkEmbeddings(client, source_keys=source_keys).embed_chunks(chunks) == expected


def test_empty_chunk_gets_nonzero_vector(client, call_method, embed_expected):
    texts = ["One.", "", "Two."]
    expected = embed_expected([texts])
    assert not any(expected[1])
    [expected[1]] = embed_expected([[" "]])
    embeddings = LatechunkEmbeddings(client)
    assert call_method(embeddings, "embed_chunks", create_chunks({"a": texts})) == expected
    assert any(expected[1])
    assert call_method(embeddings, "embed_chunks", []) == []


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([Document("a", metadata={"url": "x"})], r"chunk 0 has no value .* 'source'.*\['url'\]"),
        ([Document("a", metadata={"source": ""})], "chunk 0 has no value"),
        (["a"], "chunk 0 must be a Document, not str"),
        ("a", "chunks must be a list of Document objects, not str"),
        (
            [
                *create_chunks({"a": ["x"], "b": ["y"]}),
                Document.model_construct(page_content="\ud800", metadata={"source": "b"}),
            ],
            "^source='b': chunk 1 is not valid Unicode",
        ),
    ],
)
def test_invalid_chunks_are_rejected(client, call_method, chunks, message):
    with pytest.raises(LatechunkError, match=message):
        call_method(LatechunkEmbeddings(client), "embed_chunks", chunks)


def test_invalid_arguments_are_rejected(client):
    with pytest.raises(LatechunkError, match=r"model must be a Client, .* not str"):
        LatechunkEmbeddings("localhost:8001")
    with pytest.raises(LatechunkError, match=r"source_keys=\[\] must be"):
        LatechunkEmbeddings(client, source_keys=[])
    embeddings = LatechunkEmbeddings(client)
    with pytest.raises(LatechunkError, match="ids has 1 entries for 7 chunks"):
        embeddings.add_documents(InMemoryVectorStore(embeddings), create_chunks(LEASES), ids=["a"])


@pytest.mark.parametrize("store_class", [InMemoryVectorStore, BatchingStore])
@pytest.mark.parametrize("ids", [None, list("abcdefg")])
def test_equal_texts_are_stored_with_their_own_context(
    client, call_method, embed_expected, store_class, ids
):
    embeddings, chunks = LatechunkEmbeddings(client), create_chunks(LEASES)
    store = store_class(embeddings)
    stored_ids = call_method(embeddings, "add_documents", store, chunks, ids=ids)
    expected = embed_expected(LEASES.values())
    assert len(set(map(tuple, expected))) == len(chunks)
    assert [store.store[stored_id]["vector"] for stored_id in stored_ids] == expected
    assert [row.metadata for row in store.get_by_ids(stored_ids)] == [c.metadata for c in chunks]
    assert ids in (None, stored_ids)


def test_concurrent_writes_do_not_share_vectors(client, embed_expected):
    embeddings, barrier = LatechunkEmbeddings(client), asyncio.Barrier(2)

    class SynchronizedStore(InMemoryVectorStore):
        async def aadd_documents(self, documents, **kwargs):
            await barrier.wait()
            return await super().aadd_documents(documents, **kwargs)

    store, documents = SynchronizedStore(embeddings), {k: v[:3] for k, v in LEASES.items()}

    async def write_documents():
        return await asyncio.gather(
            *(embeddings.aadd_documents(store, create_chunks({k: v})) for k, v in documents.items())
        )

    stored_ids = [stored_id for ids in asyncio.run(write_documents()) for stored_id in ids]
    assert [store.store[i]["vector"] for i in stored_ids] == embed_expected(documents.values())


def test_copied_context_has_no_vectors_after_write(client, embed_expected):
    embeddings, contexts = LatechunkEmbeddings(client), []

    class ContextCopyingStore(InMemoryVectorStore):
        def add_documents(self, documents, **kwargs):
            contexts.append(copy_context())
            return super().add_documents(documents, **kwargs)

    embeddings.add_documents(ContextCopyingStore(embeddings), create_chunks(LEASES))
    assert contexts[0].run(embeddings.embed_documents, ["Signed."]) == embed_expected([["Signed."]])


@pytest.mark.parametrize("method", ["add_documents", "index_documents"])
def test_store_with_other_embeddings_is_rejected(client, call_method, method):
    store = InMemoryVectorStore(LatechunkEmbeddings(client))
    args = [InMemoryRecordManager("test")] * (method == "index_documents")
    with pytest.raises(LatechunkError, match=r"store\.embeddings must be this"):
        call_method(LatechunkEmbeddings(client), method, store, create_chunks(LEASES), *args)
    assert not store.store


@pytest.mark.filterwarnings("ignore::latechunk.integrations.MissingContextWarning")
def test_store_that_bypasses_staged_vectors_raises(client):
    class ThreadedStore(InMemoryVectorStore):
        def add_documents(self, documents):
            with ThreadPoolExecutor(1) as executor:
                return executor.submit(Context().run, super().add_documents, documents).result()

    class RewritingStore(InMemoryVectorStore):
        def add_documents(self, documents):
            return super().add_documents([Document(d.page_content.upper()) for d in documents])

    embeddings = LatechunkEmbeddings(client)
    with pytest.raises(LatechunkError, match="ThreadedStore did not call embed_documents for 4"):
        embeddings.add_documents(ThreadedStore(embeddings), create_chunks(LEASES))
    with pytest.raises(LatechunkError, match="RewritingStore embeds a text that is not"):
        embeddings.add_documents(RewritingStore(embeddings), create_chunks(LEASES))


@pytest.mark.parametrize("cleanup", ["incremental", "full"])
@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_index_replaces_every_chunk_of_changed_document(
    client, call_method, embed_expected, cleanup, batch_size
):
    record_manager, store = InMemoryRecordManager("test"), InMemoryVectorStore(None)
    options = {"cleanup": cleanup, "batch_size": batch_size, "source_id_key": "source"}

    def count_added(documents, window):
        store.embedding = LatechunkEmbeddings(client, window=window)
        chunks = create_chunks(documents)
        result = call_method(
            store.embedding, "index_documents", store, chunks, record_manager, **options
        )
        vectors = embed_expected(documents.values(), window=window)
        texts = [chunk.page_content for chunk in chunks]
        assert get_stored_rows(store) == sorted(zip(texts, vectors, strict=True))
        assert all(chunk.id is None for chunk in chunks)
        return result["num_added"]

    edited = LEASES | {"clinic": ["The tenant is a gym.", *LEASES["clinic"][1:]]}
    steps = [(LEASES, 128), (LEASES, 128), (edited, 128), (edited, 16)]
    added_counts = [count_added(*step) for step in steps]
    # LangChain's incremental cleanup deletes and adds again the later batches of a source.
    if cleanup == "full" or batch_size == 100:
        assert added_counts == [7, 0, 3, 7]
