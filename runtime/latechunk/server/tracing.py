"""OpenTelemetry spans, exported over OTLP. Unless that is configured, nothing is imported."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from latechunk.core.context import RequestContext, format_traceparent
from latechunk.errors import LatechunkError, require_extra
from latechunk.utils.logs import log_event
from latechunk.version import __version__

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

Attributes = dict[str, str | float | None]
"""A span's attributes. With the attribute `error.type`, its status is an error."""

_EXPORTER_PACKAGES = {"grpc": "grpc", "http/protobuf": "http"}

_logger = logging.getLogger(__name__)
_tracer: "Tracer | None" = None


def is_tracing_enabled() -> bool:
    return _tracer is not None


@contextmanager
def export_traces() -> Iterator[None]:
    """Export spans during the block, if the standard `OTEL_*` variables ask for it.

    A platform may set them in every container, so a configuration error only logs a warning.
    """
    global _tracer
    if _tracer or not _is_export_requested():
        yield
        return
    try:
        _tracer, shut_down = _create_tracer()
    except (LatechunkError, ValueError) as error:
        log_event(_logger, logging.WARNING, "tracing_disabled", reason=str(error))
    if not _tracer:
        yield
        return
    try:
        yield
    finally:
        _tracer = None
        shut_down()


@contextmanager
def start_span(name: str, context: RequestContext) -> Iterator[Attributes]:
    """Trace the block as a server span under `context.traceparent`, which then becomes that span.

    Yields the attributes, which the block may extend. They must hold no text and no API key.
    """
    attributes: Attributes = {"latechunk.request_id": context.request_id}
    if not _tracer:
        yield attributes
        return
    span, context.traceparent = open_span(name, context.traceparent, is_server=True)
    try:
        yield attributes
    except BaseException as error:
        attributes.setdefault("error.type", type(error).__name__)
        raise
    finally:
        close_span(span, attributes)


def open_span(
    name: str, traceparent: str | None, start_time_ns: int | None = None, *, is_server: bool = False
) -> tuple["Span", str]:
    """Start a child of `traceparent`, and return it with its own. Tracing must be enabled."""
    from opentelemetry.context import Context
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    assert _tracer
    parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""}, Context())
    kind = SpanKind.SERVER if is_server else SpanKind.INTERNAL
    span = _tracer.start_span(name, parent, kind, start_time=start_time_ns)
    ids = span.get_span_context()
    return span, format_traceparent(ids.trace_id, ids.span_id, ids.trace_flags)


def close_span(
    span: "Span", attributes: Mapping[str, str | float | None], end_time_ns: int | None = None
) -> None:
    """End `span` with those `attributes` that are not None."""
    from opentelemetry.trace import StatusCode

    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if attributes.get("error.type"):
        span.set_status(StatusCode.ERROR)
    span.end(end_time_ns)


def _read_otlp_variable(name: str) -> str | None:
    prefix = "OTEL_EXPORTER_OTLP"
    return os.environ.get(f"{prefix}_TRACES_{name}") or os.environ.get(f"{prefix}_{name}")


def _is_export_requested() -> bool:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if exporters := os.environ.get("OTEL_TRACES_EXPORTER"):
        return "otlp" in exporters.lower().replace(" ", "").split(",")
    return bool(_read_otlp_variable("ENDPOINT"))


def _create_tracer() -> tuple["Tracer", Callable[[], None]]:
    """Return a tracer, and the function that exports its remaining spans."""
    protocol = _read_otlp_variable("PROTOCOL") or "http/protobuf"
    if not (package := _EXPORTER_PACKAGES.get(protocol)):
        raise LatechunkError(f"the OTLP protocol {protocol!r} must be grpc or http/protobuf")
    with require_extra("otel"):
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        exporters = import_module(f"opentelemetry.exporter.otlp.proto.{package}.trace_exporter")
    defaults = Resource.create({"service.name": "latechunk", "service.version": __version__})
    resource = defaults.merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporters.OTLPSpanExporter()))
    return provider.get_tracer("latechunk", __version__), provider.shutdown
