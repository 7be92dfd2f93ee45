"""One model of the HTTP API: its client, names and metadata."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from latechunk.client.client import Client
from latechunk.core.tokens import TokenCodec
from latechunk.server.http.schemas import InputType


@dataclass(frozen=True)
class ModelEndpoint:
    """One model of the repository."""

    client: Client
    """Connected to that model on the Triton server."""
    aliases: Sequence[str] = ()
    """Additional model names that requests may use."""
    revision: str | None = None
    """The checkpoint's commit, which responses report."""
    load_tokenizer: Callable[[], TokenCodec] = field(kw_only=True)
    """Called when a request first needs the model's tokenizer."""


class ServedModel:
    """The model at `endpoint`, which has the repository name `name`."""

    def __init__(self, name: str, endpoint: ModelEndpoint) -> None:
        self.name, self.client = name, endpoint.client
        self.aliases, self.revision = endpoint.aliases, endpoint.revision
        self.info, self.capacity = info, capacity = self.client.get_status()
        source = PurePosixPath(info.name)
        self.source_names = [source.name] if source.is_absolute() else [str(source), source.name]
        self._load_tokenizer, self._created_at = endpoint.load_tokenizer, int(time.time())
        is_query_server = capacity.queries_only or info.only_for == "queries"
        self.default_input_type: InputType = "query" if is_query_server else "document"
        self.identity = {
            "fingerprint": info.fingerprint,
            "revision": self.revision,
            "precision": info.precision,
        }

    @cached_property
    def tokenizer(self) -> TokenCodec:
        """Loading blocks, so use this only off the event loop."""
        return self._load_tokenizer()

    def create_card(self, name: str, input_type: InputType | None) -> dict[str, Any]:
        """Return OpenAI's model object for `name`, extended with the model's limits."""
        return {
            "id": name,
            "object": "model",
            "created": self._created_at,
            "owned_by": "latechunk",
            **self.identity,
            "window": self.info.window,
            "long_window": self.info.long_window,
            "max_window": self.info.max_window,
            "dimensions": self.info.dimensions,
            "input_type": input_type or self.default_input_type,
        }
