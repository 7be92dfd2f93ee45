"""Split inputs into sections, batch them into requests, and collect the results in order.

Nothing here blocks. `RequestBatcher.run` yields whatever must be waited for, so the blocking and
the asyncio interfaces share it, and each supplies only its way of waiting.
"""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from latechunk.core.requests import EmbeddingParams, EmbedResponse, Section
from latechunk.errors import LatechunkError
from latechunk.frontend.flow_control import REQUEST_BYTES, FlowLimits, count_section_bytes
from latechunk.frontend.outputs import OutputCollector, Result
from latechunk.frontend.sections import create_query_section, split_document

SectionOrError = Section | LatechunkError
"""A section of an input, or the validation error that ends that input."""


def split_input(item: Any, params: EmbeddingParams) -> Iterator[SectionOrError]:
    """Split `item`, a document or a query according to `params.task`, into sections."""
    try:
        if params.task == "queries":
            yield create_query_section(item)
        else:
            yield from split_document(item, params.window)
    except LatechunkError as error:
        yield error


@dataclass
class PendingInput:
    """A read from an asynchronous `source`, which the consumer of `RequestBatcher.run` awaits."""

    source: AsyncIterator[Any]
    item: Any = None
    error: Exception | None = None

    async def read(self) -> None:
        """Store the next item of `source`, or the exception that it raises."""
        try:
            self.item = await anext(self.source)
        except Exception as error:
            self.error = error


def iter_async_inputs(inputs: AsyncIterable[Any]) -> Iterator[Any]:
    """Adapt `inputs` for `RequestBatcher.run`: yield a `PendingInput` before each item."""
    pending = PendingInput(aiter(inputs))
    while True:
        yield pending
        if isinstance(pending.error, StopAsyncIteration):
            return
        if pending.error is not None:
            raise pending.error
        yield pending.item


@dataclass
class _RequestBatch:
    sections: list[SectionOrError] = field(default_factory=list)
    byte_count: int = 0
    future: Future[EmbedResponse] = field(default_factory=Future)


class RequestBatcher:
    """Batches one stream of inputs into requests, with backpressure.

    Args:
        submit: Starts a request.
        get_max_in_flight: Returns the in-flight limit, which changes with the replica count.
        limits: The size limits of a request.
        params: The parameters of every request.
        collector: Assembles section results into outputs.
    """

    def __init__(
        self,
        submit: Callable[[list[Section], EmbeddingParams], Future[EmbedResponse]],
        get_max_in_flight: Callable[[], int],
        limits: FlowLimits,
        params: EmbeddingParams,
        collector: OutputCollector,
    ) -> None:
        self.params = params
        self._submit, self._get_max_in_flight = submit, get_max_in_flight
        self._limits, self._collector = limits, collector
        self._max_sections = limits.max_sections
        self._open_batch = _RequestBatch()
        self._in_flight: deque[_RequestBatch] = deque()
        self._is_full = False
        self._source_error: Exception | None = None

    def run(
        self, inputs: Iterable[Any]
    ) -> Generator[Result | Future[EmbedResponse] | PendingInput, None, None]:
        """Embed `inputs`, and yield their results in order.

        The consumer must wait for each `Future` or `PendingInput` that is yielded before it
        resumes the generator. Closing the generator cancels the in-flight requests. An exception
        from `inputs` is raised after the results of all preceding inputs.
        """
        try:
            for section in self._iter_sections(inputs):
                if isinstance(section, PendingInput):
                    yield section
                    continue
                self._add_section(section)
                while self._is_full:
                    yield from self._collect_oldest()
            self._flush_batch()
            while self._in_flight:
                yield from self._collect_oldest()
        finally:
            for batch in self._in_flight:
                batch.future.cancel()
        if self._source_error is not None:
            raise self._source_error

    def _iter_sections(self, inputs: Iterable[Any]) -> Iterator[SectionOrError | PendingInput]:
        try:
            for item in inputs:
                if isinstance(item, PendingInput):
                    yield item
                else:
                    yield from split_input(item, self.params)
        except Exception as error:
            self._source_error = error

    def _add_section(self, section: SectionOrError) -> None:
        byte_count = count_section_bytes(section) if isinstance(section, Section) else 0
        if byte_count >= REQUEST_BYTES:  # it may reach the request limits by itself
            self._flush_batch()
        batch = self._open_batch
        batch.sections.append(section)
        batch.byte_count += byte_count
        if isinstance(section, Section):
            max_bytes = self._limits.read_ahead_bytes if section.context_after else REQUEST_BYTES
            if batch.byte_count < max_bytes and len(batch.sections) < self._max_sections:
                return
        self._flush_batch()

    def _flush_batch(self) -> None:
        batch, self._open_batch = self._open_batch, _RequestBatch()
        if sections := [section for section in batch.sections if isinstance(section, Section)]:
            batch.future = self._submit(sections, self.params)
        else:
            batch.future.set_result([])
        if batch.sections:
            self._in_flight.append(batch)
            self._update_backpressure()

    def _collect_oldest(self) -> Iterator[Result | Future[EmbedResponse]]:
        yield self._in_flight[0].future
        batch = self._in_flight.popleft()
        results = iter(batch.future.result())
        self._update_backpressure()
        for section in batch.sections:
            if isinstance(section, Section):
                yield from self._collector.add_result(next(results), last=not section.context_after)
            else:
                yield from self._collector.add_result(section, last=True)

    def _update_backpressure(self) -> None:
        """Cache `_is_full` per request: `get_max_in_flight` is too slow to call per input."""
        load = sum(self._limits.compute_load(batch.byte_count) for batch in self._in_flight)
        self._is_full = max(len(self._in_flight), load) >= self._get_max_in_flight()
