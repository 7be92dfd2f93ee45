"""Resolve `--model` and `--server` to an embedder."""

import hashlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import latechunk
from latechunk.errors import LatechunkError
from latechunk.server.auth import read_api_key
from latechunk.utils.options import DEFAULT_MODEL

if TYPE_CHECKING:
    from latechunk.frontend.base import BaseEmbedder

_DEFAULT_BUNDLE_VERSION = 4  # increment to invalidate cached exports of the default model


def open_model(
    model: str | None,
    server: str | None,
    devices: Sequence[str] | None,
    threads: int | None = None,
    token_budget: int | None = None,
    *,
    server_model: str | None = None,
    send_api_key: bool = True,
) -> "BaseEmbedder":
    """Connect to `server_model` on `server` if that is set, or else load `model` on `devices`.

    `send_api_key` must be False for an address that came from an index and not from the user.
    """
    if server:
        from latechunk.protocol import MODEL_NAME

        name = MODEL_NAME if server_model is None else server_model
        return latechunk.Client(
            server, model=name, api_key=read_api_key() if send_api_key else None
        )
    validate_server_model(server, server_model)
    return latechunk.Embedder(
        resolve_bundle(model), device=devices, threads=threads, token_budget=token_budget
    )


def validate_server_model(server: str | None, server_model: str | None) -> None:
    if server_model is not None and not server:
        raise LatechunkError("--server-model needs --server")


def resolve_bundle(model: str | None) -> Path:
    """Return the bundle of `model`. A checkpoint is exported into the user's cache on first use."""
    from platformdirs import user_cache_path

    from latechunk.bundle.manifest import MANIFEST_FILE

    model = model or DEFAULT_MODEL
    if (Path(model) / MANIFEST_FILE).is_file():
        return Path(model)
    bundle = user_cache_path("latechunk") / "bundles" / _compute_cache_name(model)
    if not (bundle / MANIFEST_FILE).is_file():
        from latechunk_export import export

        print(f"Exporting {model} to {bundle}, once.", file=sys.stderr)
        export(model, bundle)
    return bundle


def _compute_cache_name(model: str) -> str:
    directory = Path(model).resolve()
    if not Path(model).is_dir():
        name = model.strip("./").replace("/", "--")
        return f"{name}@{_DEFAULT_BUNDLE_VERSION}" if model == DEFAULT_MODEL else name
    # Further training can overwrite a local checkpoint.
    files = sorted(path for path in directory.iterdir() if path.is_file())
    state = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return f"{directory.name}-{hashlib.sha256(repr(state).encode()).hexdigest()[:16]}"
