import asyncio

import pytest

from latechunk import AsyncClient


@pytest.fixture(autouse=True)
def disable_langsmith_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")  # it overrides the other three spellings


@pytest.fixture
def client(models):
    return models.get_client("modernbert-tiny", "float")


@pytest.fixture(
    params=[
        ("modernbert-tiny", "embedder"),
        ("modernbert-tiny", "async_client"),
        ("tiny", "client"),
    ],
    ids="-".join,
)
def shape_and_kind(request):
    return request.param


@pytest.fixture
def shape(shape_and_kind):
    return shape_and_kind[0]


@pytest.fixture
def any_model(models, shape_and_kind):
    shape, kind = shape_and_kind
    if kind != "async_client":
        yield getattr(models, f"get_{kind}")(shape, "float")
        return
    async_client = AsyncClient(models.get_server(shape, "float").address)
    yield async_client
    asyncio.run(async_client.close())


@pytest.fixture(params=["blocking", "asyncio"])
def call_method(request):
    """Call a method by name, or its asyncio counterpart, whose name starts with `a`."""

    def call(instance, name, *args, **kwargs):
        if request.param == "blocking":
            return getattr(instance, name)(*args, **kwargs)
        return asyncio.run(getattr(instance, "a" + name.strip("_"))(*args, **kwargs))

    return call


@pytest.fixture
def embed_expected(client):
    """Return the rows of `Client.embed_documents` as one list."""

    def embed(documents, model=client, **kwargs):
        embeddings = model.embed_documents(documents, **kwargs)
        return [vector for embedding in embeddings for vector in embedding.vectors.tolist()]

    return embed
