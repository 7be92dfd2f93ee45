"""The spans of a completed request. They are built from its timings, after its response is sent."""

import time

from latechunk.server.access_log import Status
from latechunk.server.backend.request import InferenceRequest
from latechunk.server.tracing import Attributes, close_span, open_span


def record_spans(request: InferenceRequest, model: str, task: str | None, status: Status) -> None:
    """Record the proxy's span, the engine's below it, and one for each stage below that."""
    context, end_ns, end_time = request.context, time.time_ns(), time.monotonic()

    def convert_time(monotonic_time: float) -> int:
        return end_ns - int((end_time - max(monotonic_time, request.arrival_time)) * 1e9)

    arrival_ns = convert_time(request.arrival_time)
    proxy_span, context.traceparent = open_span(
        "triton.proxy", context.traceparent, request.proxy_time_ns or arrival_ns, is_server=True
    )
    engine_span, engine_traceparent = open_span("engine", context.traceparent, arrival_ns)
    if not engine_span.is_recording():
        return
    stage_end = context.computed_until or end_time
    for name, seconds in (
        ("compute", context.compute_seconds),
        ("queue", context.queue_seconds),
        ("tokenize", context.tokenize_seconds),
    ):
        if seconds:
            span, _ = open_span(name, engine_traceparent, convert_time(stage_end - seconds))
            span.end(convert_time(stage_end))
            stage_end -= seconds
    attributes: Attributes = {
        "latechunk.request_id": context.request_id,
        "gen_ai.request.model": model,
        "error.type": None if status in ("ok", "partial") else status,
    }
    engine_attributes: Attributes = {
        "gen_ai.operation.name": "embeddings",
        "gen_ai.usage.input_tokens": context.token_count,
        "latechunk.task": task,
        "latechunk.key": context.key_name,
        "latechunk.status": status,
    }
    close_span(engine_span, attributes | engine_attributes, end_ns)
    close_span(proxy_span, attributes, end_ns)
