"""Start, monitor and stop a Triton server, with the HTTP API in front of it."""

import os
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import psutil

from latechunk.bundle.loader import Bundle
from latechunk.bundle.manifest import Manifest
from latechunk.client.client import Client
from latechunk.core.requests import ModelInfo
from latechunk.errors import EngineRestarting, LatechunkError, Unavailable
from latechunk.protocol import add_timeout_margin
from latechunk.server.auth import (
    API_KEY_VARIABLE,
    KEYS_FILE_VARIABLE,
    LAUNCHER_KEY_VARIABLE,
    KeyStore,
)
from latechunk.server.config import ServerConfig
from latechunk.server.http.options import HttpOptions
from latechunk.server.launcher.metrics_endpoint import MetricsEndpoint
from latechunk.server.launcher.network import (
    LOOPBACK,
    Certificate,
    get_local_address,
    is_port_open,
    reserve_ports,
    resolve_host,
)
from latechunk.server.launcher.triton_binary import ENGINE_COMMAND, find_triton
from latechunk.server.launcher.triton_process import TritonProcess, is_alive
from latechunk.server.launcher.uvicorn_thread import run_uvicorn
from latechunk.server.repository import DeployedModel, link_bundle, list_models, validate_model
from latechunk.server.tracing import export_traces

_POLL_SECONDS = 0.1
_HEALTH_CHECK_SECONDS = 0.5
# Consecutive. At ten seconds for each timeout, the proxy restarts a hung engine before this.
_MAX_FAILED_CHECKS = 9
_BACKEND_START_SECONDS = 60
_MAX_METRICS_CONNECTIONS = 32


@dataclass(frozen=True)
class RunningModel:
    client: Client
    """The launcher's own, without retries."""
    version: int
    bundle: Bundle
    aliases: Sequence[str]


class Server:
    """A real Triton process, ready on entering a `with` block and drained on leaving it.

    Args:
        model: A bundle, or a repository that `deploy` wrote.
        host: The address that every port binds.
        grpc_port: 0 selects a free port, as it does for the other ports.
        http_port: The port of Triton's own HTTP API. None disables it.
        api_port: The port of the HTTP API. None disables it.
        config: Overrides the repository's configuration.
        http_options: The settings of the HTTP API.
        aliases: Additional model names that the HTTP API accepts, as `ALIAS` or `ALIAS=MODEL`.
        api_key: A bearer token. With it or `api_keys_file`, every port requires one to embed.
        api_keys_file: Named keys, as `KeyStore` reads them.
        certificate: Enables TLS on gRPC and the HTTP API.
        log: Called with each line of Triton's output.
        engine_command: What the proxy runs to start the engine process.
        environment: Additional variables for Triton and the engines.
        other_models: Models of the repository to load although they are not latechunk's.
    """

    models: dict[str, RunningModel]
    """By repository name. The first is the default."""
    address: str
    """Where a `Client` on this machine connects."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        host: str = LOOPBACK,
        grpc_port: int = 8001,
        http_port: int | None = None,
        metrics_port: int = 8002,
        api_port: int | None = None,
        config: ServerConfig | None = None,
        http_options: HttpOptions | None = None,
        aliases: Sequence[str] = (),
        api_key: str | None = None,
        api_keys_file: Path | None = None,
        certificate: Certificate | None = None,
        log: Callable[[str], None] | None = None,
        engine_command: Sequence[str] = ENGINE_COMMAND,
        environment: Mapping[str, str] | None = None,
        other_models: Sequence[str] = (),
    ) -> None:
        ports = {"grpc": grpc_port, "http": http_port, "metrics": metrics_port, "api": api_port}
        self.ports = {name: port for name, port in ports.items() if port is not None}
        self._model_directory, self._host = Path(model).absolute(), host
        self._config = config or ServerConfig()
        self._http_options = http_options or HttpOptions()
        self._aliases, self._api_key, self._certificate = aliases, api_key, certificate
        self._log, self._engine_command = log, engine_command
        self._environment, self._other_models = environment or {}, other_models
        self._key_store = KeyStore(api_key, api_keys_file and api_keys_file.absolute())

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            scratch_directory = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="latechunk-")
            )
            self._start_triton(Path(scratch_directory), stack)
            self._wait_until_ready()
            if "api" in self.ports:
                self._start_api(stack)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def info(self) -> ModelInfo:
        """The default model's metadata."""
        return next(iter(self.models.values())).client.info

    @property
    def processes(self) -> list[psutil.Process]:
        return self._triton.list_processes()

    def watch(self) -> None:
        """Block until the server fails. Triton alone would keep reporting a dead model as ready.

        Triton is then stopped immediately, so that clients fail over instead of waiting. An engine
        restart is not a failure, however long it takes.
        """
        backends, failure_counts = self.processes[0].children(), Counter[str]()
        try:
            while True:
                for _ in range(round(_HEALTH_CHECK_SECONDS / _POLL_SECONDS)):
                    self._triton.check_running()
                    if not all(map(is_alive, backends)):
                        raise LatechunkError("Triton's Python backend died, so Triton was stopped")
                    time.sleep(_POLL_SECONDS)
                self._key_store.refresh_keys()  # also without requests, as the engines do
                self._check_health(failure_counts)
        except LatechunkError:
            self._triton.stop(0)
            raise

    def _check_health(self, failure_counts: Counter[str]) -> None:
        """Raise once a model has failed `_MAX_FAILED_CHECKS` consecutive checks."""
        for name, model in self.models.items():
            try:
                model.client.get_status()
                failure_counts[name] = 0
            except EngineRestarting:
                failure_counts[name] = 0
            except Unavailable:
                failure_counts[name] += 1
                if failure_counts[name] == _MAX_FAILED_CHECKS:
                    raise

    def _start_triton(self, scratch_directory: Path, stack: ExitStack) -> None:
        repository = scratch_directory / "models"
        deployed_models = self._link_repository(repository)
        bundles = [Bundle(model.bundle_directory) for model in deployed_models]
        aliases = _group_aliases(self._aliases, [model.name for model in deployed_models])
        binary = find_triton(scratch_directory, self._engine_command)
        certificate = self._certificate
        self._host = host = resolve_host(self._host, binary.loopback_only)
        self.ports = reserve_ports(host, self.ports | {"triton-metrics": 0})
        self._triton_addresses = addresses = {
            "grpc": (host, self.ports["grpc"]),
            "metrics": (LOOPBACK, self.ports.pop("triton-metrics")),
        }
        if "http" in self.ports:  # it has no TLS, so with a certificate it binds only loopback
            addresses["http"] = LOOPBACK if certificate else host, self.ports["http"]
        self.address = f"{get_local_address(host)}:{self.ports['grpc']}"
        tls = certificate.create_client_tls() if certificate else False
        launcher_key = secrets.token_hex() if self._key_store.is_enabled else ""
        create_client = partial(Client, retry_seconds=0, api_key=launcher_key, tls=tls)
        self.models = {
            model.name: RunningModel(
                stack.enter_context(create_client(self.address, model=model.name)),
                model.version,
                bundle,
                aliases[model.name],
            )
            for model, bundle in zip(deployed_models, bundles, strict=True)
        }
        arguments = [
            f"--model-repository={repository}",
            f"--allow-http={str('http' in addresses).lower()}",
            *(f"--{name}-address={address}" for name, (address, _) in addresses.items()),
            *(f"--{name}-port={port}" for name, (_, port) in addresses.items()),
        ]
        if certificate:
            arguments += ["--grpc-use-ssl=true", f"--grpc-server-cert={certificate.chain}"]
            arguments.append(f"--grpc-server-key={certificate.key}")
        environment = {
            **self._environment,
            **self._config.to_environment(),
            API_KEY_VARIABLE: self._api_key or "",
            KEYS_FILE_VARIABLE: str(self._key_store.keys_file or ""),
            LAUNCHER_KEY_VARIABLE: launcher_key,
        }
        # Before Triton, so that metrics are served until it has drained.
        self._metrics = MetricsEndpoint(addresses["metrics"])
        metrics_address = host, self.ports["metrics"]
        stack.enter_context(
            run_uvicorn(self._metrics, metrics_address, None, lambda: 0, _MAX_METRICS_CONNECTIONS)
        )
        self._triton = TritonProcess(binary, arguments, environment, self._log)
        stack.callback(lambda: self._triton.stop(self._get_drain_timeout()))

    def _start_api(self, stack: ExitStack) -> None:
        from latechunk.server.http.app import ModelEndpoint, create_app

        stack.enter_context(export_traces())
        endpoints = {
            name: ModelEndpoint(
                model.client,
                model.aliases,
                model.bundle.manifest.revision,
                load_tokenizer=model.bundle.create_tokenizer_loader(),
            )
            for name, model in self.models.items()
        }
        app = create_app(endpoints, self._key_store, self._http_options)
        api_address = self._host, self.ports["api"]
        stack.enter_context(
            run_uvicorn(
                self._metrics.count_responses(app),
                api_address,
                self._certificate,
                self._get_drain_timeout,
            )
        )

    def _link_repository(self, links: Path) -> list[DeployedModel]:
        """Fill the directory `links` with the models to load, and return latechunk's.

        The backend cannot open a path that is not ASCII, so it sees only symlinks.
        """
        if not (models := list_models(self._model_directory)):
            Manifest.read(self._model_directory)  # its error names the caller's path
            return [link_bundle(self._model_directory, links, ServerConfig())]
        links.mkdir()
        for model in models:
            validate_model(model)
        for name in (*(model.name for model in models), *self._other_models):
            (links / name).symlink_to(self._model_directory / name)
        return models

    def _wait_until_ready(self) -> None:
        """Block until a query has passed through gRPC, the backend and each model."""
        backend_seen_at = time.monotonic()
        # Triton opens its ports one after another, when the model has loaded.
        while not all(is_port_open(*address) for address in self._triton_addresses.values()):
            self._triton.check_running()
            if self._triton.has_backend():
                backend_seen_at = time.monotonic()
            elif time.monotonic() > backend_seen_at + _BACKEND_START_SECONDS:
                self._triton.stop(0)  # 2.51 waits forever for a backend that failed to execute
                raise LatechunkError(
                    f"Triton's Python backend has not run for {_BACKEND_START_SECONDS} seconds: "
                    + self._triton.describe_failure()
                )
            time.sleep(_POLL_SECONDS)
        for model in self.models.values():
            model.client.embed_queries(["ready"])

    def _get_drain_timeout(self) -> float:
        drain_seconds = 0.0
        for model in self.models.values():
            with suppress(LatechunkError):
                drain_seconds += model.client.get_status().capacity.drain_seconds
        return add_timeout_margin(drain_seconds)


def _group_aliases(aliases: Sequence[str], names: list[str]) -> dict[str, list[str]]:
    """Return the `aliases` of each model in `names`. One without `=MODEL` is the first model's."""
    groups: dict[str, list[str]] = {name: [] for name in names}
    for entry in aliases:
        alias, name = entry.rsplit("=", 1) if "=" in entry else (entry, names[0])
        if name not in groups:
            raise LatechunkError(f"--alias {entry} must name one of the models {', '.join(names)}")
        groups[name].append(alias)
    return groups
