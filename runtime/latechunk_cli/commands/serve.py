"""`latechunk serve`."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from latechunk.errors import LatechunkError
from latechunk.server.auth import API_KEY_VARIABLE, KEYS_FILE_VARIABLE, read_api_key
from latechunk.server.config import ServerConfig
from latechunk.server.http.options import HttpOptions
from latechunk.utils.logs import (
    LOG_FORMAT_VARIABLE,
    LOG_FORMATS,
    LOG_LEVEL_VARIABLE,
    LOG_LEVELS,
    configure_logging,
    log_event,
    read_log_settings,
)
from latechunk.utils.options import (
    DEFAULT_MODEL,
    Option,
)
from latechunk_cli.models import resolve_bundle

if TYPE_CHECKING:
    from latechunk.server.launcher.launcher import Server

_PortOption = partial(Option, metavar="PORT", group="Network")
_LogOption = partial(Option, group="Logging")

_logger = logging.getLogger("latechunk.serve")


def run_server(
    model: Annotated[
        Path | None,
        Option(f"A bundle or a model repository. Default: {DEFAULT_MODEL}.", "BUNDLE|REPOSITORY"),
    ] = None,
    /,
    *,
    host: Annotated[str, Option("The listen address.", "HOST", group="Network")] = "127.0.0.1",
    grpc_port: Annotated[int, _PortOption("The gRPC port. 0 selects a free port.")] = 8001,
    metrics_port: Annotated[int, _PortOption("The metrics port. 0 selects a free port.")] = 8002,
    api_port: Annotated[int, _PortOption("The HTTP API's port. 0 selects a free port.")] = 8080,
    http_port: Annotated[
        int | None, _PortOption("The port of Triton's native HTTP API. Default: disabled.")
    ] = None,
    tls_cert: Annotated[
        Path | None,
        Option("The certificate chain for gRPC and the HTTP API.", "FILE", group="Network"),
    ] = None,
    tls_key: Annotated[
        Path | None, Option("The private key of --tls-cert.", "FILE", group="Network")
    ] = None,
    alias: Annotated[
        Sequence[str],
        Option(
            "An additional name in the HTTP API for MODEL, or for the default model. Repeatable.",
            "NAME[=MODEL]",
            accumulate=True,
            single_value=True,
        ),
    ] = (),
    api_keys_file: Annotated[
        Path | None,
        Option(
            "A JSON file of named API keys and their rate limits, which is reread when it changes. "
            f"Default: {KEYS_FILE_VARIABLE}.",
            "FILE",
            group="Network",
        ),
    ] = None,
    log_format: Annotated[
        str | None,
        _LogOption(f"Default: {LOG_FORMAT_VARIABLE}, or else text.", choices=LOG_FORMATS),
    ] = None,
    log_level: Annotated[
        str | None,
        _LogOption(f"Default: {LOG_LEVEL_VARIABLE}, or else info.", choices=LOG_LEVELS),
    ] = None,
    verbose: Annotated[bool, _LogOption("Include Triton's own log.")] = False,
    **options: Annotated[Any, ServerConfig, HttpOptions],
) -> int:
    """Run a Triton server until Ctrl-C or SIGTERM."""
    from latechunk.server.launcher.launcher import Server
    from latechunk.server.launcher.log_relay import relay_line
    from latechunk.server.launcher.network import Certificate

    default_format, default_level = read_log_settings("info")
    log_format, log_level = log_format or default_format, log_level or default_level
    log_handler = configure_logging(log_format, log_level)
    http_options = {field.name: options.pop(field.name) for field in fields(HttpOptions)}
    try:
        if bool(tls_cert) != bool(tls_key):
            raise LatechunkError("--tls-cert and --tls-key go together")
        for variable in (API_KEY_VARIABLE, KEYS_FILE_VARIABLE):
            if variable in os.environ and not os.environ[variable].strip():
                raise LatechunkError(
                    f"{variable} is empty: set it, or unset it to disable authentication"
                )
        if not api_keys_file and KEYS_FILE_VARIABLE in os.environ:
            api_keys_file = Path(os.environ[KEYS_FILE_VARIABLE])
        server = Server(
            model or resolve_bundle(None),
            host=host,
            grpc_port=grpc_port,
            http_port=http_port,
            metrics_port=metrics_port,
            api_port=api_port,
            config=ServerConfig(**options),
            http_options=HttpOptions(**http_options),
            aliases=alias,
            api_key=read_api_key(),
            api_keys_file=api_keys_file,
            certificate=Certificate(tls_cert, tls_key) if tls_cert and tls_key else None,
            log=partial(relay_line, handler=log_handler, verbose=verbose),
            environment={LOG_FORMAT_VARIABLE: log_format, LOG_LEVEL_VARIABLE: log_level},
        )
        log_event(_logger, logging.INFO, "starting", message="loading and warming up the models")
        with server, suppress(KeyboardInterrupt):
            _report_readiness(server)
            server.watch()
    except LatechunkError as error:
        if log_format == "text":
            raise
        log_event(_logger, logging.ERROR, "failed", message=str(error))
        return 1
    finally:
        log_handler.flush()
    return 0


def _report_readiness(server: "Server") -> None:
    """Log each model, and print one line with the addresses, which scripts wait for."""
    from latechunk.server.launcher.preflight import list_warnings

    warnings = (
        line for model in server.models.values() for line in list_warnings(model.bundle.manifest)
    )
    for warning in dict.fromkeys(warnings):
        log_event(_logger, logging.WARNING, "preflight", message=warning)
    summaries = []
    for name, model in server.models.items():
        info = model.client.info
        log_event(
            _logger,
            logging.INFO,
            "model_ready",
            model=name,
            version=model.version,
            source=info.name,
            fingerprint=info.fingerprint,
        )
        prefix = f"{name}: " if len(server.models) > 1 else ""
        summaries.append(f"{prefix}{info.name} ({info.precision}) is ready on {info.device}")
    ports = server.ports
    triton_http = f"Triton's HTTP on port {ports['http']}, " if "http" in ports else ""
    print(
        f"{'; '.join(summaries)}: gRPC at {server.address}, the API on port {ports['api']}, "
        f"{triton_http}metrics on port {ports['metrics']}",
        flush=True,
    )
