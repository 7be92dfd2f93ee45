"""The model under test: a bundle, a server, or both."""

from typing import Any

from latechunk import Client, Embedder
from latechunk.bundle.loader import Bundle
from latechunk.core.batch import TokenSequence
from latechunk.core.requests import CHARACTERS_PER_TOKEN, SectionResult, Task
from latechunk.embedder.preprocessing import tokenize_section
from latechunk.engines import resolve_devices
from latechunk.engines.base import get_default_token_budget
from latechunk.errors import LatechunkError
from latechunk.frontend.base import BaseEmbedder
from latechunk.frontend.sections import create_query_section, split_document
from latechunk.protocol import MODEL_NAME
from latechunk.server.auth import read_api_key
from latechunk.text.chunking import split_sentences
from latechunk.utils.serialization import to_stored
from latechunk_bench.performance.config import BenchmarkConfig
from latechunk_bench.performance.results import LATECHUNK_GRPC, LATECHUNK_LOCAL
from latechunk_bench.performance.workloads import Workload


def estimate_tokens(_: Task, text: str) -> int:
    """Estimate the token count of `text`, for a model whose tokenizer is not available."""
    return len(text) // CHARACTERS_PER_TOKEN


class BenchmarkTarget:
    """Opens the model in `bundle` or at `address`, and tokenizes workloads for it."""

    def __init__(self, bundle: Bundle | None, address: str | None, config: BenchmarkConfig) -> None:
        self.bundle = bundle
        self.address = address
        self.model_name = MODEL_NAME if config.server_model is None else config.server_model
        self.tokenizer = bundle.load_tokenizer() if bundle else None
        self.devices = (
            resolve_devices(bundle, config.devices) if bundle and not config.server else []
        )
        self._config = config
        if bundle and not address:
            self.info = bundle.manifest.create_model_info(", ".join(self.devices))
        else:
            with self.open_client() as client:
                self.info = client.info
        if bundle and bundle.manifest.fingerprint != self.info.fingerprint:
            raise LatechunkError(
                f"{address} does not serve {bundle.directory}: its fingerprint is "
                f"{self.info.fingerprint}, expected {bundle.manifest.fingerprint}"
            )

    def fetch_settings(self) -> dict[str, dict[str, Any]]:
        """Return the settings of the in-process embedder and of the server, by implementation."""
        config, settings = self._config, {}
        if self.devices:
            settings[LATECHUNK_LOCAL] = to_stored(self.info) | {
                "threads": config.threads,
                "token_budget": config.token_budget or get_default_token_budget(self.devices[0]),
            }
        if self.address:
            with self.open_client() as client:
                info, capacity = client.get_status()
            settings[LATECHUNK_GRPC] = {
                "address": self.address,
                "server_model": self.model_name,
                **to_stored(info),
                "batch_tokens": capacity.batch_tokens,
                "wait_seconds": {k: round(v, 3) for k, v in capacity.wait_seconds.items()},
                "queries_only": capacity.queries_only,
            }
        return settings

    def open_model(self) -> BaseEmbedder:
        """Return a client if there is a server address, and otherwise an in-process embedder."""
        return self.open_client() if self.address else self.open_embedder()

    def open_client(self) -> Client:
        """Return a client without retries, which would hide rejected requests."""
        return Client(
            self.address or "", model=self.model_name, retry_seconds=0, api_key=read_api_key()
        )

    def open_embedder(self) -> Embedder:
        """Load the bundle in this process."""
        config = self._config
        return Embedder(
            config.bundle or "",
            device=config.devices,
            threads=config.threads,
            token_budget=config.token_budget,
        )

    def count_tokens(self, task: Task, text: str) -> int:
        """Return the token count of `text` for `task`. Without a bundle, estimate it."""
        if not self.tokenizer:
            return estimate_tokens(task, text)
        if task == "queries":
            return len(self.tokenizer.encode_query(text).ids)
        return len(self.tokenizer.encode_document(split_sentences(text), from_raw_text=True).ids)

    def count_workload_tokens(self, workload: Workload) -> list[int]:
        """Return the exact token count of each text. Without a bundle, the server counts them."""
        if self.tokenizer:
            return [self.count_tokens(workload.task, text) for text in workload.texts]
        with self.open_model() as model:
            if workload.task == "documents":
                return [
                    document.tokens
                    for document in model.stream(workload.texts, window=workload.window)
                ]
            params = self.info.resolve_params("queries")
            response = model.submit(
                list(map(create_query_section, workload.texts)), params
            ).result()
        return [
            int(result.window_stats[0, 1])
            for result in response
            if isinstance(result, SectionResult)
        ]

    def tokenize_request(self, workload: Workload, texts: list[str]) -> list[TokenSequence]:
        """Return the engine's input for one request of `texts`. Baselines get the same input."""
        if not (tokenizer := self.tokenizer):
            return []
        params = self.info.resolve_params(workload.task, window=workload.window)
        if workload.task == "queries":
            sections = list(map(create_query_section, texts))
        else:
            sections = [
                section for text in texts for section in split_document(text, params.window)
            ]
        return [
            sequence
            for section in sections
            for sequence in tokenize_section(section, params, tokenizer).windows
        ]
