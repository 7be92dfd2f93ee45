import pickle

import pytest
from llama_index.core import Document, VectorStoreIndex
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.ingestion import IngestionCache, IngestionPipeline
from llama_index.core.node_parser import HierarchicalNodeParser, SentenceSplitter, get_leaf_nodes
from llama_index.core.schema import MetadataMode, NodeRelationship, RelatedNodeInfo, TextNode
from llama_index.core.storage.kvstore import SimpleKVStore

from latechunk import LatechunkError
from latechunk.integrations import MissingContextWarning
from latechunk.integrations.llama_index import LatechunkEmbedding
from support import TEXTS

pytestmark = pytest.mark.filterwarnings("error::latechunk.integrations.MissingContextWarning")

LEASES = {
    "bakery": ["The tenant is a bakery.", "Rent is due."],
    "clinic": ["The tenant is a clinic.", "Rent is due."],
}


def create_splitter(chunk_size=20, chunk_overlap=0):
    """Use neither tiktoken nor NLTK."""
    return SentenceSplitter(
        chunk_size=chunk_size,
        chunk_overlap=chunk_overlap,
        tokenizer=str.split,
        chunking_tokenizer_fn=lambda text: [text],
    )


def create_nodes(documents, **kwargs):
    return [
        TextNode(
            text=text,
            relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=source)},
            **kwargs,
        )
        for source, texts in documents.items()
        for text in texts
    ]


def get_vectors(nodes):
    return [node.embedding for node in nodes]


def test_interleaved_overlapping_nodes_match_client(
    models, shape, any_model, call_method, embed_expected
):
    documents = [
        create_splitter(60, 30)([Document(text=TEXTS[name][:900], metadata={"name": name})])
        for name in ("english", "german")
    ]
    texts = [[node.text for node in nodes] for nodes in documents]
    assert min(map(len, texts)) > 1
    client = models.get_client(shape, "float")
    dimensions = client.info.dimensions[0]
    expected = embed_expected(texts, client, window=256, dimensions=dimensions)

    embed_model = LatechunkEmbedding(
        any_model, window=256, dimensions=dimensions, embed_batch_size=1
    )
    positions = {node.id_: position for nodes in documents for position, node in enumerate(nodes)}
    nodes = [*documents[0], *documents[1]]
    call_method(embed_model, "__call__", sorted(nodes, key=lambda node: positions[node.id_]))
    assert get_vectors(nodes) == expected
    [query] = client.embed_queries(["Who pays?"], dimensions=dimensions).tolist()
    assert call_method(embed_model, "get_query_embedding", "Who pays?") == query


def test_index_stores_contextual_vectors_at_any_batch_size(client, embed_expected):
    embed_model, splitter = LatechunkEmbedding(client, embed_batch_size=2), create_splitter()
    texts = [TEXTS[name][:400] for name in ("english", "german", "spanish")]
    index = VectorStoreIndex.from_documents(
        [Document(text=text) for text in texts[:2]],
        transformations=[splitter, embed_model],
        embed_model=embed_model,
        insert_batch_size=1,
    )
    index.insert(Document(text=texts[2]))
    expected = embed_expected(map(splitter.split_text, texts))
    assert list(index.vector_store.data.embedding_dict.values()) == expected


def test_texts_without_source_are_embedded_alone(client, call_method, embed_expected):
    embed_model, texts = LatechunkEmbedding(client), LEASES["bakery"]
    expected = embed_expected([[text] for text in texts])
    with pytest.warns(MissingContextWarning, match="transformations="):
        assert call_method(embed_model, "get_text_embedding_batch", texts) == expected
    assert call_method(embed_model, "get_text_embedding", texts[0]) == expected[0]
    assert get_vectors(embed_model([TextNode(text=text) for text in texts])) == expected


@pytest.mark.parametrize(
    ("metadata", "source_keys", "is_one_document"),
    [
        ([{"file_path": "/a.pdf", "page_label": page} for page in "12"], None, True),
        ([{"file_path": f"/{name}/a.pdf", "page_label": "1"} for name in "xy"], None, False),
        ([{"file_name": "a.pdf", "page_label": page} for page in "12"], None, False),
        ([{"file_path": "/a.csv"}] * 2, None, False),
        ([{"file_path": "/a.md"}] * 2, "file_path", True),
    ],
)
def test_metadata_identifies_document(
    client, embed_expected, metadata, source_keys, is_one_document
):
    texts = LEASES["bakery"]
    pages = [Document(text=t, metadata=fields) for t, fields in zip(texts, metadata, strict=True)]
    nodes = LatechunkEmbedding(client, source_keys=source_keys)(create_splitter(100)(pages))
    assert get_vectors(nodes) == embed_expected(
        [texts] if is_one_document else [[t] for t in texts]
    )


def test_metadata_is_prepended_only_on_request(client, embed_expected):
    nodes = create_nodes(LEASES, metadata={"title": "Lease"})
    assert get_vectors(LatechunkEmbedding(client)(nodes)) == embed_expected(LEASES.values())
    expected = embed_expected([f"title: Lease\n\n{t}" for t in texts] for texts in LEASES.values())
    embed_model = LatechunkEmbedding(client, metadata_mode=MetadataMode.EMBED)
    assert get_vectors(embed_model(nodes)) == expected


def test_each_hierarchy_level_is_one_document(client, embed_expected):
    splitters = {str(size): create_splitter(size) for size in (60, 30, 15)}
    parser = HierarchicalNodeParser.from_defaults(
        node_parser_ids=list(splitters), node_parser_map=splitters
    )
    nodes = parser([Document(text=TEXTS["english"][:700])])
    roots, leaves = [node for node in nodes if not node.parent_node], get_leaf_nodes(nodes)
    levels = [roots, [node for node in nodes if node.parent_node and node.child_nodes], leaves]
    embed_model = LatechunkEmbedding(client)
    expected = embed_expected([node.text for node in level] for level in levels)
    assert get_vectors(embed_model(nodes)) == expected
    assert get_vectors(embed_model(leaves)) == expected[-len(leaves) :]


def test_empty_page_has_finite_score(client):
    embed_model = LatechunkEmbedding(client)
    pages = [
        Document(text=text, metadata={"file_path": "/a.pdf", "page_label": str(page)})
        for page, text in enumerate(["", *LEASES["bakery"]])
    ]
    index = VectorStoreIndex.from_documents(
        pages, transformations=[create_splitter(100), embed_model], embed_model=embed_model
    )
    scores = [hit.score for hit in index.as_retriever(similarity_top_k=3).retrieve("Rent?")]
    assert len(scores) == 3
    assert all(-1 <= score <= 1 for score in scores)


def test_nodes_and_queries_bypass_text_cache(client, call_method, embed_expected):
    cache = SimpleKVStore()
    embed_model = LatechunkEmbedding(client, embeddings_cache=cache)
    independent_vector = embed_model.get_text_embedding("Rent is due.")
    nodes = call_method(embed_model, "__call__", create_nodes(LEASES))
    assert get_vectors(nodes) == embed_expected(LEASES.values())
    [query] = client.embed_queries(["Rent is due."]).tolist()
    assert call_method(embed_model, "get_query_embedding", "Rent is due.") == query
    assert query != independent_vector
    [entry] = cache.get_all("embeddings").values()
    assert list(entry.values()) == [independent_vector]


def test_ingestion_cache_distinguishes_model_and_options(
    models, client, call_method, embed_expected
):
    cache, other_client = IngestionCache(), models.get_client("tiny", "float")
    for model, window in [(client, 128), (client, 128), (client, 16), (other_client, 128)]:
        embed_model = LatechunkEmbedding(model, window=window)
        pipeline = IngestionPipeline(transformations=[embed_model], cache=cache)
        nodes = call_method(pipeline, "run", nodes=create_nodes(LEASES))
        assert get_vectors(nodes) == embed_expected(LEASES.values(), model, window=window)
    assert len(cache.cache.get_all(cache.collection)) == 3


def test_callbacks_receive_embedded_texts(client, call_method):
    handler = TokenCountingHandler(tokenizer=str.split)
    embed_model = LatechunkEmbedding(client, callback_manager=CallbackManager([handler]))
    call_method(embed_model, "__call__", create_nodes(LEASES))
    assert handler.total_embedding_token_count == 16


def test_invalid_use_is_rejected(client):
    embed_model = LatechunkEmbedding(client)
    with pytest.raises(LatechunkError, match="without num_workers"):
        pickle.dumps(embed_model)
    assert embed_model.get_query_embedding("It is still usable.")
    with pytest.raises(LatechunkError, match="chunk 0 has no value for the metadata key 'url'"):
        LatechunkEmbedding(client, source_keys="url")(create_nodes(LEASES))
    with pytest.raises(ValueError, match="windw"):
        LatechunkEmbedding(client, windw=512)
