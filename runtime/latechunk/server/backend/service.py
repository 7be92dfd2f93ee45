"""Authenticate, admit and embed a request, in the engine process."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from latechunk import protocol
from latechunk.core.requests import (
    CHARACTERS_PER_TOKEN,
    TASKS,
    EmbeddingParams,
    EmbedResponse,
    Section,
    SectionResult,
)
from latechunk.embedder.embedder import Embedder
from latechunk.embedder.preprocessing import MAX_QUERY_CHARACTERS_PER_TOKEN, find_query_length_error
from latechunk.errors import LatechunkError, Overloaded, RateLimited, Unauthenticated
from latechunk.frontend.request_batcher import SectionOrError
from latechunk.server.access_log import CompletedRequest, Status, log_access_batch
from latechunk.server.auth import KeyStore
from latechunk.server.backend.admission import AdmissionController, estimate_tokens
from latechunk.server.backend.metrics import MetricCollector
from latechunk.server.backend.rate_limit import RateLimiter
from latechunk.server.backend.request import InferenceRequest
from latechunk.server.backend.slicing import MIN_SLICE_CHARACTERS, SlicedRequest, split_section
from latechunk.server.backend.spans import record_spans
from latechunk.server.config import ServerConfig
from latechunk.server.parameters import resolve_request_params, validate_parameters
from latechunk.server.tracing import is_tracing_enabled
from latechunk.utils.futures import complete_future, fail_future
from latechunk.utils.system import count_usable_cores

_MAX_INLINE_BYTES = 1024  # tokenizing this takes less time than a thread switch
_SLICE_CHARACTERS_PER_BATCH_TOKEN = 2 * CHARACTERS_PER_TOKEN  # about two batches
_MAX_SLICED_REQUESTS = 16  # concurrent, per task


class EmbeddingService:
    """Serves requests from the directory `bundle`, as configured by `config`.

    Args:
        model: Its name in the repository, for logs, metrics and spans.
        key_store: Authenticates each request.
    """

    def __init__(self, bundle: Path, config: ServerConfig, model: str, key_store: KeyStore) -> None:
        self._model, self._key_store, self._rate_limiter = model, key_store, RateLimiter()
        self._completed_requests: deque[CompletedRequest] = deque()
        self._flush_lock = threading.Lock()
        devices = config.devices or "all"
        self._embedder = Embedder(
            bundle, device=devices, threads=config.threads, token_budget=config.token_budget
        )
        self.stats = self._embedder.scheduler.stats
        self.admission = AdmissionController(self._embedder, config.queue_seconds)
        self._queries_only = bool(config.queries_only)
        self._max_query_characters = (
            MAX_QUERY_CHARACTERS_PER_TOKEN * self._embedder.info.long_window
        )
        self._slice_characters = max(
            MIN_SLICE_CHARACTERS, _SLICE_CHARACTERS_PER_BATCH_TOKEN * self._embedder.batch_tokens
        )
        self.metrics = MetricCollector(
            model, bundle.parent.name, self._embedder.scheduler, self.admission, key_store
        )
        # Each task has its own threads, so a query never waits while a document is tokenized.
        threads = min(len(self._embedder.scheduler.engines), count_usable_cores())
        self._tokenizer_pools = {
            task: ThreadPoolExecutor(threads, f"latechunk-{task}") for task in TASKS
        }
        self._slicer_pools = {  # these threads mostly wait for results
            task: ThreadPoolExecutor(_MAX_SLICED_REQUESTS, f"latechunk-{task}-slices")
            for task in TASKS
        }

    def handle_request(self, request: InferenceRequest) -> None:
        """Start `request` without waiting for it. Any error is set on `request.outputs`."""
        try:
            if request.parse_error:
                raise request.parse_error
            request.key = self._key_store.find_key(request.context.authorization)
            if not request.key:
                raise Unauthenticated(protocol.INVALID_KEY_MESSAGE)
            request.context.key_name = request.key.name
            self.check_health()
            validate_parameters(request.parameters)
            if request.parameters.get("task") == "describe":
                capacity = replace(self.admission.get_capacity(), queries_only=self._queries_only)
                request.outputs.set_result(
                    protocol.encode_description(self._embedder.info, capacity)
                )
            else:
                self._admit_request(request, self._resolve_params(request.parameters))
        except Exception as error:
            task = request.parameters.get("task")
            if task in TASKS and not isinstance(error, RateLimited):
                counter_name = "refusals" if isinstance(error, Overloaded) else "failures"
                self.stats.add(task, **{counter_name: 1})
            fail_future(request.outputs, error)

    def record_request(self, request: InferenceRequest, status: Status) -> None:
        """Account for `request`, whose response had `status`. `flush_records` completes that."""
        context, seconds = request.context, time.monotonic() - request.arrival_time
        if (task := request.parameters.get("task")) == "describe" and status == "ok":
            return  # a health check
        task = task if task in TASKS else None
        if request.charged_tokens and request.key:
            self._rate_limiter.settle_tokens(
                request.key, request.charged_tokens, context.token_count
            )
        if is_tracing_enabled():
            record_spans(request, self._model, task, status)
        self._completed_requests.append((context, task, status, seconds, time.time()))

    def flush_records(self) -> None:
        """Count and log the completed requests. In a batch, each costs a fraction of the time."""
        with self._flush_lock:
            queue = self._completed_requests
            requests = [queue.popleft() for _ in range(len(queue))]
            self.metrics.add_requests(requests)
            log_access_batch(requests, self._model)

    def check_health(self) -> None:
        """Raise `Unavailable` if an engine has failed or hung."""
        self._embedder.scheduler.check_health()

    def close(self) -> None:
        """Complete the admitted requests, and release the model."""
        for pool in (*self._slicer_pools.values(), *self._tokenizer_pools.values()):
            pool.shutdown()
        self._embedder.close()
        self.flush_records()

    def _resolve_params(self, parameters: Mapping[str, Any]) -> EmbeddingParams:
        info, task = self._embedder.info, parameters.get("task", "")
        if task not in TASKS:
            raise LatechunkError(
                f"the parameter task must be documents, queries or describe, not {task!r:.100}"
            )
        if task == "documents" and self._queries_only:
            raise LatechunkError("this server takes only queries: it has queries_only=true")
        if parameters.get("fingerprint", info.fingerprint) != info.fingerprint:
            raise LatechunkError(
                f"it runs {info.name}, in another vector space than this client began with"
            )
        return resolve_request_params(
            info,
            task,
            parameters.get("dimensions"),
            parameters.get("window"),
            parameters.get("chunk_size") or None,
            parameters.get("max_chunks"),
            parameters.get("prefix"),
        )

    def _admit_request(self, request: InferenceRequest, params: EmbeddingParams) -> None:
        input_size = protocol.validate_request_size(request.inputs)
        items, request.inputs = protocol.decode_sections(request.inputs), {}
        if params.task == "queries" and input_size > self._max_query_characters:
            items = [self._check_query_length(item, params.window) for item in items]
            input_size = sum(item.character_count for item in items if isinstance(item, Section))
        if request.key and request.key.tokens_per_minute:
            request.charged_tokens = self._rate_limiter.charge_tokens(
                request.key, estimate_tokens(input_size)
            )
        reserved_tokens = self.admission.reserve(
            params.task, input_size, request.parameters.get(protocol.TICKET_PARAMETER)
        )
        if params.task == "queries" and input_size <= _MAX_INLINE_BYTES:
            self._enqueue_request(request, params, items, reserved_tokens)
        elif input_size <= self._slice_characters:
            self._tokenizer_pools[params.task].submit(
                self._enqueue_request, request, params, items, reserved_tokens
            )
        else:
            self._slicer_pools[params.task].submit(
                self._embed_slices, request, params, items, reserved_tokens
            )

    def _check_query_length(self, item: SectionOrError, window: int) -> SectionOrError:
        """Return `item`, or an error if it is too long to be worth tokenizing."""
        error = find_query_length_error(item, window) if isinstance(item, Section) else None
        return error or item

    def _enqueue_request(
        self,
        request: InferenceRequest,
        params: EmbeddingParams,
        items: list[SectionOrError],
        reserved_tokens: int,
    ) -> None:
        response: Future[EmbedResponse] = Future()
        try:
            if request.is_cancelled():
                response.cancel()
            elif (sections := _get_unsplit_sections(items, params)) is not None:
                response = self._embedder.submit(
                    sections, params, request.is_cancelled, request.context
                )
            else:
                self._slicer_pools[params.task].submit(
                    self._embed_slices, request, params, items, reserved_tokens
                )
                return
        except Exception as error:
            response.set_exception(error)
        self.admission.release(params.task, reserved_tokens)
        response.add_done_callback(partial(self._complete_request, request, params))

    def _embed_slices(
        self,
        request: InferenceRequest,
        params: EmbeddingParams,
        items: list[SectionOrError],
        reserved_tokens: int,
    ) -> None:
        input_size = max(
            sum(item.character_count for item in items if isinstance(item, Section)), 1
        )
        unreleased_tokens = reserved_tokens

        def submit_slice(sections: list[Section]) -> Future[EmbedResponse]:
            """Tokenize on the shared threads, whose number bounds the tokenizers' memory."""
            nonlocal unreleased_tokens
            future = self._tokenizer_pools[params.task].submit(tokenize_slice, sections).result()
            released_tokens = min(
                reserved_tokens * sum(s.character_count for s in sections) // input_size,
                unreleased_tokens,
            )
            unreleased_tokens -= released_tokens
            self.admission.release(params.task, released_tokens)
            return future

        def tokenize_slice(sections: list[Section]) -> Future[EmbedResponse]:
            if request.is_cancelled():
                self.stats.add(params.task, dropped=len(sections))
                raise CancelledError
            return self._embedder.submit(sections, params, request.is_cancelled, request.context)

        response: Future[EmbedResponse] = Future()
        try:
            sliced_request = SlicedRequest(items, params)
            response.set_result(sliced_request.embed(submit_slice, self._slice_characters))
        except CancelledError:
            self.stats.add(params.task, dropped=len(sliced_request.unsubmitted))
            response.cancel()
        except Exception as error:
            response.set_exception(error)
        self.admission.release(params.task, unreleased_tokens)
        self._complete_request(request, params, response)

    def _complete_request(
        self, request: InferenceRequest, params: EmbeddingParams, response: Future[EmbedResponse]
    ) -> None:
        if response.cancelled():
            request.outputs.cancel()
            return
        if error := response.exception():
            self.stats.add(params.task, failures=1)
            fail_future(request.outputs, error)
            return
        results = response.result()
        chunk_counts = [
            len(result.chunk_lengths) for result in results if isinstance(result, SectionResult)
        ]
        if failure_count := len(results) - len(chunk_counts):
            request.result_status = "partial" if chunk_counts else "invalid"
        complete_future(request.outputs, partial(_encode_outputs, request, results))
        self.stats.add(params.task, requests=1, chunks=sum(chunk_counts), failures=failure_count)


def _encode_outputs(request: InferenceRequest, response: EmbedResponse) -> protocol.Tensors:
    if request.parameters.get(protocol.PACKED):
        return protocol.pack_response(response, request.context if request.returns_usage else None)
    outputs = protocol.encode_response(response)
    if request.proxy_time_ns is None:  # an earlier release's config.pbtxt lacks this output
        return outputs
    return {**outputs, **protocol.encode_request_id(request.context.request_id)}


def _get_unsplit_sections(
    items: list[SectionOrError], params: EmbeddingParams
) -> list[Section] | None:
    """Return `items` if each is a section that needs no split, as from `Client`, or else None."""
    sections = [item for item in items if isinstance(item, Section)]
    if len(sections) < len(items):
        return None
    try:
        is_split = params.task == "documents" and any(
            len(split_section(section, params)) > 1 for section in sections
        )
    except LatechunkError:
        return None
    return None if is_split else sections
