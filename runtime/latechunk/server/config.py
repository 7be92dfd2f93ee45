"""The configuration of the engine process.

`deploy` writes it as `parameters` in `config.pbtxt`. A `LATECHUNK_*` environment variable overrides
each parameter, which is how `serve` passes its flags.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from latechunk.errors import LatechunkError
from latechunk.utils.options import (
    DEVICES,
    THREADS,
    TOKEN_BUDGET,
    Option,
    parse_count,
    parse_positive_float,
    parse_positive_int,
)
from latechunk.utils.serialization import Key, from_stored, to_stored

DEFAULT_MAX_RESTARTS = 5


_QUEUE_SECONDS = Option(
    "Reject documents when the queue's estimated duration exceeds this, and queries when it "
    "exceeds a twelfth of this. Default: 60.",
    "SECONDS",
    parse_positive_float,
)
_QUERIES_ONLY = Option("Reject documents.")
_MAX_RESTARTS = Option(
    f"The maximum consecutive restarts of a failed engine. Default: {DEFAULT_MAX_RESTARTS}.",
    parse=parse_count,
)


def _parse_bool(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError("expected true or false")
    return text == "true"


_PARSERS: dict[str, Callable[[str], Any]] = {
    "devices": lambda text: text.split(","),
    "threads": parse_positive_int,
    "token_budget": parse_positive_int,
    "queue_seconds": parse_positive_float,
    "queries_only": _parse_bool,
    "max_restarts": parse_count,
}


@dataclass(frozen=True)
class ServerConfig:
    """A field that is None takes the repository's value, or else its default."""

    devices: Annotated[Sequence[str] | None, Key("devices"), DEVICES] = None
    threads: Annotated[int | None, Key("threads"), THREADS] = None
    token_budget: Annotated[int | None, Key("token_budget"), TOKEN_BUDGET] = None
    queue_seconds: Annotated[float | None, Key("queue_seconds"), _QUEUE_SECONDS] = None
    queries_only: Annotated[bool | None, Key("queries_only"), _QUERIES_ONLY] = None
    max_restarts: Annotated[int | None, Key("max_restarts"), _MAX_RESTARTS] = None

    def to_parameters(self) -> dict[str, str]:
        """Return the fields that are set, as `config.pbtxt` parameters."""
        return {
            name: ",".join(value) if name == "devices" else str(value).lower()
            for name, value in to_stored(self).items()
            if value is not None
        }

    def to_environment(self) -> dict[str, str]:
        """Return the fields that are set, as environment variables."""
        return {f"LATECHUNK_{name.upper()}": text for name, text in self.to_parameters().items()}

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, str]) -> Self:
        """Parse the `parameters` of `config.pbtxt`, overridden by the environment."""
        values = {}
        for name, parse in _PARSERS.items():
            if text := os.environ.get(f"LATECHUNK_{name.upper()}") or parameters.get(name):
                try:
                    values[name] = parse(text)
                except ValueError as error:
                    raise LatechunkError(
                        f"the setting {name} cannot be {text!r}: {error}"
                    ) from None
        return from_stored(cls, values)
