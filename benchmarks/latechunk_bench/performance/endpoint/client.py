"""A client for OpenAI's `/v1/embeddings` and TEI's `/embed`."""

import base64
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import orjson

from latechunk.core.requests import CHARACTERS_PER_TOKEN
from latechunk.errors import LatechunkError
from latechunk.utils.array_types import Array
from latechunk_bench.performance.endpoint.connection import Connection, HttpError, JsonResponse

_DEFAULT_BATCH_SIZE = 32
_MAX_PARALLEL_REQUESTS = 8
_MAX_BATCH_BYTES = 1_000_000  # TEI's default payload limit is 2 MB, and `/info` omits it
_MAX_WINDOW = 8192


class EndpointOutput(NamedTuple):
    vectors: Array
    """One row per text."""
    token_count: int
    """As the endpoint reports it, or else estimated."""


class EndpointClient:
    """Detects the API and the limits of the endpoint behind `connection`, and embeds with it.

    Args:
        model: The `model` of an OpenAI request. Default: the only one that the endpoint lists.
        batch_size: The maximum texts per request. Default: TEI's `max_client_batch_size`, or 32.
    """

    def __init__(self, connection: Connection, model: str | None, batch_size: int | None) -> None:
        self._connection = connection
        root = re.sub(r"(/v1)?(/embeddings)?$|/embed$", "", connection.path, count=1)
        self._info = self._fetch_tei_info(root)
        self._is_tei = connection.path.endswith("/embed") or (
            bool(self._info) and connection.path == root and not model
        )
        if self._is_tei and model:
            raise LatechunkError("--url-model does not apply to TEI's /embed, which has one model")
        openai_base = connection.path.removesuffix("/embeddings") if connection.path else "/v1"
        self._path = f"{root}/embed" if self._is_tei else f"{openai_base}/embeddings"
        self._model = model or self._info.get("served_model_name") or self._info.get("model_id")
        cards = [] if self._is_tei else self._fetch_model_cards(openai_base)
        if not (self._model or self._is_tei):
            self._model = self._select_model(cards)

        max_batch_size = self._get_limit("max_client_batch_size")
        if batch_size and max_batch_size and batch_size > max_batch_size:
            raise LatechunkError(
                f"--url-batch-size={batch_size} exceeds the endpoint's "
                f"max_client_batch_size={max_batch_size}"
            )
        self._batch_size = batch_size or max_batch_size or _DEFAULT_BATCH_SIZE
        self._parallel_request_count = _MAX_PARALLEL_REQUESTS
        if max_texts := self._get_limit("max_concurrent_requests"):  # TEI counts each text
            self._parallel_request_count = min(
                max(max_texts // self._batch_size, 1), _MAX_PARALLEL_REQUESTS
            )
        self.window = min(self._get_limit("max_input_length") or _MAX_WINDOW, _MAX_WINDOW)
        self.reports_tokens = True
        self.url = connection.format_url(connection.path)

        settings = {
            "url": connection.format_url(self._path),
            "api": "TEI" if self._is_tei else "OpenAI",
            "model": self._redact_value(self._model),
            "dimensions": self.embed_texts(["warm up"]).vectors.shape[1],
            "texts_per_request": self._batch_size,
            "parallel_requests": self._parallel_request_count,
        }
        reported = next((card for card in cards if card["id"] == self._model), {}) | self._info
        self.settings = settings | self._redact_value(
            {name: value for name, value in reported.items() if name not in settings}
        )

    def embed_texts(self, texts: Sequence[str]) -> EndpointOutput:
        """Embed `texts`, in parallel requests if they exceed the limits of one."""
        batches = list(self._split_batches(texts))
        if len(batches) == 1:
            return self._embed_batch(batches[0])
        with ThreadPoolExecutor(self._parallel_request_count) as pool:
            outputs = list(pool.map(self._embed_batch, batches))
        return EndpointOutput(
            np.concatenate([output.vectors for output in outputs]),
            sum(output.token_count for output in outputs),
        )

    def _split_batches(self, texts: Sequence[str]) -> Iterator[list[str]]:
        batch: list[str] = []
        batch_bytes = 0
        for text in texts:
            text_bytes = len(orjson.dumps(text))
            if len(batch) == self._batch_size or (
                batch and batch_bytes + text_bytes > _MAX_BATCH_BYTES
            ):
                yield batch
                batch, batch_bytes = [], 0
            batch.append(text)
            batch_bytes += text_bytes
        yield batch

    def _embed_batch(self, texts: list[str]) -> EndpointOutput:
        # TEI truncates by default. base64 is the default of OpenAI's own client.
        body = (
            {"inputs": texts, "truncate": False}
            if self._is_tei
            else {"input": texts, "model": self._model, "encoding_format": "base64"}
        )
        response = self._connection.send_request(self._path, body)
        try:
            vectors, token_count = self._parse_response(response)
            is_valid = vectors.ndim == 2 and len(vectors) == len(texts) and vectors.size > 0
        except (AttributeError, KeyError, TypeError, ValueError):
            is_valid = False
        if not (is_valid and np.isfinite(vectors).all()):
            raise LatechunkError(
                f"{self._connection.format_url(self._path)} did not return one finite vector for "
                f"each of {len(texts)} texts"
            )
        if not token_count:
            self.reports_tokens = False
            token_count = sum(-(-len(text) // CHARACTERS_PER_TOKEN) for text in texts)
        return EndpointOutput(vectors, token_count)

    def _parse_response(self, response: JsonResponse) -> tuple[Array, int]:
        if self._is_tei:
            token_count = response.headers.get("x-compute-tokens", 0)
            return np.array(response.body, np.float32), int(token_count)
        rows = [
            np.frombuffer(base64.b64decode(row), "<f4") if isinstance(row, str) else row
            for row in (item["embedding"] for item in response.body["data"])
        ]
        usage = response.body.get("usage") or {}
        token_count = usage.get("prompt_tokens") or usage.get("total_tokens") or 0
        return np.array(rows, np.float32), int(token_count)

    def _fetch_tei_info(self, root: str) -> dict[str, Any]:
        """Return TEI's `/info`, whose limits also apply to its OpenAI route, or else {}."""
        with suppress(HttpError):
            info = self._connection.send_request(f"{root}/info").body
            if isinstance(info, dict) and "max_client_batch_size" in info:
                return info
        return {}

    def _fetch_model_cards(self, openai_base: str) -> list[dict[str, Any]]:
        try:
            body = self._connection.send_request(f"{openai_base}/models").body
        except HttpError as error:
            if self._model:
                return []
            raise LatechunkError(f"--url-model is not set, and {error}") from None
        cards = body.get("data") if isinstance(body, dict) else None
        cards = cards if isinstance(cards, list) else []
        return [card for card in cards if isinstance(card, dict) and "id" in card]

    def _select_model(self, cards: list[dict[str, Any]]) -> str:
        # latechunk lists each alias of a model, with the same fingerprint.
        if len({str(card.get("fingerprint") or card["id"]) for card in cards}) == 1:
            return str(cards[0]["id"])
        names = self._connection.redact_text(", ".join(str(card["id"]) for card in cards))
        raise LatechunkError(
            f"--url-model is required, because the endpoint lists {len(cards)} models: {names:.300}"
        )

    def _get_limit(self, name: str) -> int | None:
        value = self._info.get(name)
        return value if isinstance(value, int) and value > 0 else None

    def _redact_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._redact_value(k): self._redact_value(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(self._redact_value, value))
        return self._connection.redact_text(value) if isinstance(value, str) else value
