"""latechunk through its public API. Unlike the baselines, it is timed from raw text."""

from typing import Any

import numpy as np

import latechunk
from latechunk.frontend.base import BaseEmbedder
from latechunk.server.auth import read_api_key
from latechunk.utils.array_types import Array
from latechunk_bench.performance.baselines.protocol import BenchmarkRequest
from latechunk_bench.performance.results import LATECHUNK_LOCAL


class LatechunkCandidate:
    def __init__(self, name: str, bundle: str, server: str, **config: Any) -> None:
        engine_kwargs = {key: config[key] for key in ("threads", "token_budget")}
        self._model: BaseEmbedder = (
            latechunk.Embedder(bundle, device=config["devices"], **engine_kwargs)
            if name == LATECHUNK_LOCAL
            else latechunk.Client(server, model=config["server_model"], api_key=read_api_key())
        )

    def prepare(self, requests: list[BenchmarkRequest]) -> list[BenchmarkRequest]:
        self._model.embed_queries(["warm up"])
        return requests

    def embed(self, prepared: BenchmarkRequest) -> Array:
        if prepared["task"] == "queries":
            return self._model.embed_queries(prepared["texts"])
        documents = self._model.embed_documents(prepared["texts"], window=prepared["window"])
        return np.concatenate([document.vectors for document in documents])
