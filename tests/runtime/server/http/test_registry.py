"""Selection among several models, and the operator's defaults for TEI's routes."""

import numpy as np
import pytest
import requests

from latechunk import LatechunkError
from latechunk.errors import Unavailable

TWO_MODELS = {"large": "tiny", "small": "modernbert-tiny"}


def post_text(url, **fields):
    input_field = "input" if url.endswith("/embeddings") else "inputs"
    return requests.post(url, json={input_field: "x"} | fields)


def get_fingerprints(url):
    cards = requests.get(f"{url}/v1/models").json()["data"]
    return {card["id"]: card["fingerprint"] for card in cards if ":" not in card["id"]}


def test_name_selects_model_on_every_route(models, start_api):
    url, fingerprints = start_api(TWO_MODELS), {}
    for name, shape in TWO_MODELS.items():
        embedder = models.get_embedder(shape, "int8")
        fingerprints |= dict.fromkeys([name, shape], embedder.info.fingerprint)
        expected = embedder.embed_queries(["x"])
        for path in ("/v1/embeddings", "/embeddings"):
            [item] = post_text(url + path, model=f"{name}:query").json()["data"]
            np.testing.assert_array_equal(np.float32([item["embedding"]]), expected)
        for path in (f"/models/{name}/embed", f"/models/{shape}", f"/models/{name}/"):
            response = post_text(url + path, prompt_name="query")
            np.testing.assert_array_equal(np.float32(response.json()), expected)
        assert requests.get(f"{url}/models/{name}/info").json()["served_model_name"] == name
    assert get_fingerprints(url) == fingerprints

    for response, status, message in (
        (post_text(f"{url}/embed"), 404, "has no default model"),
        (post_text(f"{url}/embeddings", model="tei"), 404, "only large, tiny, small"),
        (post_text(f"{url}/models/large/embeddings", model="small"), 422, "contradicts"),
    ):
        assert response.status_code == status and message in response.text


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (["canary", "latechunk"], {}, "latechunk"),
        (["canary", "latechunk"], {"default_model": "canary"}, "canary"),
        (["canary", "stable"], {}, None),
    ],
)
def test_shared_checkpoint_name_denotes_only_default_model(start_api, names, options, expected):
    url = start_api(dict.fromkeys(names, "tiny"), **options)
    for path in ("/info", "/models/tiny/info"):
        assert requests.get(url + path).json().get("served_model_name") == expected


def test_unknown_default_is_rejected_at_start(start_api):
    with pytest.raises(LatechunkError, match="--default-model=other must be one of large, small"):
        start_api(TWO_MODELS, default_model="other")
    with pytest.raises(LatechunkError, match="'title' must be query or document"):
        start_api(TWO_MODELS, default_prompt_name="title")


def test_health_covers_every_model(models, start_api, monkeypatch):
    def raise_unavailable():
        raise Unavailable("the engine is restarting")

    url = start_api(TWO_MODELS)
    paths = ["/ready", "/health", "/ping", "/", "/models/small/health", "/models/large/health"]
    assert [requests.get(url + path).status_code for path in paths] == [200] * 6
    client = models.get_client("modernbert-tiny", "int8")
    monkeypatch.setattr(client, "get_status", raise_unavailable)
    assert [requests.get(url + path).status_code for path in paths] == [503] * 5 + [200]
    assert "the model small is unavailable" in requests.get(f"{url}/health").json()["error"]


def test_default_prompt_applies_unless_request_names_one(models, start_api):
    embedder = models.get_embedder("modernbert-tiny", "int8")
    query, [document] = embedder.embed_queries(["x"]), embedder.embed_documents([["x"]])
    query_prefix = embedder.manifest.text_format.query_prefix
    for options in ({"default_prompt_name": "query"}, {"default_prompt": query_prefix}):
        url = start_api({"latechunk": "modernbert-tiny"}, tei_v1_embeddings=True, **options)
        np.testing.assert_array_equal(np.float32(post_text(f"{url}/embed").json()), query)
        [item] = post_text(f"{url}/v1/embeddings").json()["data"]
        np.testing.assert_array_equal(np.float32([item["embedding"]]), query)
        response = post_text(f"{url}/embed", prompt_name="document")
        np.testing.assert_array_equal(np.float32(response.json()), document.vectors)
