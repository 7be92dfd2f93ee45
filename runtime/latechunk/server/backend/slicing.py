"""Embed a large request a slice at a time, so that memory is bounded for any request size.

A section that `Client` would have split is split here in the same way, with the same vectors.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from latechunk.core.requests import EmbeddingParams, EmbedResponse, Section, SectionResult
from latechunk.errors import LatechunkError, offset_chunk_index
from latechunk.frontend.request_batcher import SectionOrError
from latechunk.frontend.sections import split_document

MIN_SLICE_CHARACTERS = 262_144

_SLICES_IN_FLIGHT = 2  # one is computed while the next is tokenized


@dataclass(frozen=True)
class Subsection:
    index: int
    """The index in the request of the section that it was split from."""
    section: Section


class SlicedRequest:
    """Splits a request's `sections` into subsections, and concatenates their results."""

    def __init__(self, sections: Sequence[SectionOrError], params: EmbeddingParams) -> None:
        self._params = params
        self._results: list[list[SectionResult]] = [[] for _ in sections]
        self._errors: dict[int, LatechunkError] = {}
        self._chunk_count = 0
        self.unsubmitted: deque[Subsection] = deque()
        given_chunk_count = 0
        for index, section in enumerate(sections):
            try:
                if isinstance(section, LatechunkError):
                    raise section
                if not section.is_raw_text and params.task == "documents":
                    params.validate_chunk_count(given_chunk_count + len(section.texts))
                    given_chunk_count += len(section.texts)
                self.unsubmitted += [Subsection(index, s) for s in split_section(section, params)]
            except LatechunkError as error:
                self._errors[index] = error

    def embed(
        self, submit: Callable[[list[Section]], Future[EmbedResponse]], slice_characters: int
    ) -> EmbedResponse:
        """Pass slices of `slice_characters` to `submit`, and wait for every section's result."""
        in_flight: deque[tuple[list[Subsection], Future[EmbedResponse]]] = deque()
        try:
            while self.unsubmitted or in_flight:
                has_capacity = self.unsubmitted and len(in_flight) < _SLICES_IN_FLIGHT
                if in_flight and (in_flight[0][1].done() or not has_capacity):
                    subsections, future = in_flight.popleft()
                    for subsection, result in zip(subsections, future.result(), strict=True):
                        self._add_result(subsection.index, result)
                elif subsections := self._pop_slice(slice_characters):
                    in_flight.append((subsections, submit([s.section for s in subsections])))
        finally:
            for _, future in in_flight:
                future.cancel()
        return [
            self._errors.get(index) or _concatenate_results(results)
            for index, results in enumerate(self._results)
        ]

    def _pop_slice(self, max_characters: int) -> list[Subsection]:
        subsections: list[Subsection] = []
        while self.unsubmitted:
            max_characters -= self.unsubmitted[0].section.character_count
            if subsections and max_characters < 0:
                break
            if (subsection := self.unsubmitted.popleft()).index not in self._errors:
                subsections.append(subsection)
        return subsections

    def _add_result(self, index: int, result: SectionResult | LatechunkError) -> None:
        results = self._results[index]
        if index in self._errors:
            return
        if isinstance(result, LatechunkError):
            offset = sum(len(previous.chunk_lengths) for previous in results)
            self._errors[index] = offset_chunk_index(result, offset) if offset else result
            return
        self._chunk_count += len(result.chunk_lengths)
        try:
            self._params.validate_chunk_count(self._chunk_count)
        except LatechunkError as error:
            self._errors |= dict.fromkeys([index, *(s.index for s in self.unsubmitted)], error)
        else:
            results.append(result)


def split_section(section: Section, params: EmbeddingParams) -> list[Section]:
    """Return `section` as `Client` would have sent it: unchanged, unless it is too long."""
    if params.task == "queries":
        return [section]
    document = "".join(section.texts) if section.is_raw_text else section.texts
    context_size = Section(
        (), context_before=section.context_before, context_after=section.context_after
    ).character_count
    # `Client` sends under two windows of characters, and as many texts, on each side.
    if context_size > (limit := MIN_SLICE_CHARACTERS + 8 * params.window):
        raise LatechunkError(
            f"the context has {context_size:,} characters, and the limit is {limit:,}"
        )
    sections = list(split_document(document, params.window))
    if len(sections) == 1:
        return [section]
    sections[0] = replace(sections[0], context_before=section.context_before)
    sections[-1] = replace(sections[-1], context_after=section.context_after)
    return sections


def _concatenate_results(results: list[SectionResult]) -> SectionResult:
    if len(results) == 1:
        return results[0]
    return SectionResult(
        np.concatenate([result.vectors for result in results]),
        np.concatenate([result.chunk_lengths for result in results]),
        np.concatenate([result.window_stats for result in results]),
    )
