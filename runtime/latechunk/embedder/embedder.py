"""The in-process embedder. The server's engine process runs the same class."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import lru_cache, partial
from pathlib import Path

from latechunk.bundle.loader import Bundle
from latechunk.core.batch import MAX_CUDA_TOKENS, ModelOutput
from latechunk.core.context import RequestContext
from latechunk.core.requests import (
    EmbeddingParams,
    EmbedResponse,
    ModelInfo,
    Section,
    SectionResult,
    Task,
    validate_range,
)
from latechunk.embedder.postprocessing import assemble_result
from latechunk.embedder.preprocessing import TokenizedSection, tokenize_sections
from latechunk.engines import base, load_engines
from latechunk.errors import LatechunkError, Unavailable
from latechunk.frontend.base import BaseEmbedder
from latechunk.frontend.flow_control import FlowLimits
from latechunk.scheduler.queue import QueueEntry
from latechunk.scheduler.scheduler import Scheduler
from latechunk.utils.futures import complete_future

_OPS_CACHE_SIZE = 4096


class Embedder(BaseEmbedder):
    """Loads a bundle, verifies its checksums and its canary, and embeds text with it.

    Args:
        bundle: A directory that `latechunk export` wrote.
        device: `cpu`, `cuda:N`, a list with an entry for each engine, or `all` GPUs. The default
            is one device of the bundle's target.
        threads: The total over all CPU engines. The default is the number of usable cores.
        token_budget: The maximum number of tokens in a batch of several sequences. The default
            depends on the device.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        device: str | Sequence[str] | None = None,
        threads: int | None = None,
        token_budget: int | None = None,
    ) -> None:
        if token_budget is not None:
            validate_range("token_budget", token_budget, 1, MAX_CUDA_TOKENS)
        loaded_bundle = Bundle(Path(bundle))
        loaded_bundle.verify_checksums()
        engines = load_engines(loaded_bundle, device, threads)
        self._info = loaded_bundle.manifest.create_model_info(
            ", ".join(engine.device for engine in engines)
        )
        self._tokenizer = loaded_bundle.load_tokenizer()
        self.manifest = loaded_bundle.manifest
        self.scheduler = Scheduler(
            engines, token_budget or base.get_default_token_budget(engines[0].device)
        )
        self.batch_tokens = self.scheduler.token_budget * len(engines)
        # `estimate_ops` loops over the layers, and a batch can have hundreds of windows.
        self._estimate_ops = lru_cache(_OPS_CACHE_SIZE)(
            loaded_bundle.manifest.cost_model.estimate_ops
        )

    @property
    def info(self) -> ModelInfo:
        return self._info

    def get_flow_limits(self) -> FlowLimits:
        return FlowLimits(self.batch_tokens)

    def submit(
        self,
        sections: list[Section],
        params: EmbeddingParams,
        is_cancelled: Callable[[], bool] = lambda: False,
        context: RequestContext | None = None,
    ) -> Future[EmbedResponse]:
        """Tokenize `sections` with `params` on the calling thread, and enqueue their windows.

        `is_cancelled` is polled before each window runs, and cancels the request if it is true.
        The token count and the timings are added to `context`.
        """
        start_time = time.monotonic()
        tokenized_sections = tokenize_sections(
            sections, params, self._tokenizer, self._info.long_window
        )
        tokenize_seconds = time.monotonic() - start_time
        self.scheduler.stats.add(params.task, tokenize_seconds=tokenize_seconds)
        if context:
            context.tokenize_seconds += tokenize_seconds
        request = _PendingRequest(
            tokenized_sections,
            partial(assemble_result, head=self._info.head, dimensions=params.dimensions),
        )
        self.scheduler.submit(
            request.create_entries(params.task, self._estimate_ops, is_cancelled, context)
        )
        return request.future

    def close(self) -> None:
        """Finish the accepted requests, and release the model."""
        self.scheduler.close()

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is KeyboardInterrupt:
            for engine in self.scheduler.engines:
                engine.abort()
        self.close()


class _PendingRequest:
    """Collects the outputs of a request's windows, and completes `future` after the last one."""

    def __init__(
        self,
        tokenized_sections: list[TokenizedSection | LatechunkError],
        assemble: Callable[[TokenizedSection, list[ModelOutput]], SectionResult],
    ) -> None:
        self.future: Future[EmbedResponse] = Future()
        self._sections = tokenized_sections
        self._assemble = assemble
        self._windows = [
            window
            for section in tokenized_sections
            if isinstance(section, TokenizedSection)
            for window in section.windows
        ]
        self._outputs: dict[int, ModelOutput | Exception] = {}
        self._complete_if_ready()

    def create_entries(
        self,
        task: Task,
        estimate_ops: Callable[[int], int],
        is_cancelled: Callable[[], bool],
        context: RequestContext | None,
    ) -> list[QueueEntry]:
        def check_cancelled() -> bool:
            return self.future.cancel() if is_cancelled() else self.future.cancelled()

        return [
            QueueEntry(
                window,
                task,
                estimate_ops(len(window.ids)),
                partial(self._store_output, id(window)),
                check_cancelled,
                context,
            )
            for window in self._windows
        ]

    def _store_output(self, window_id: int, output: ModelOutput | Exception) -> None:
        self._outputs[window_id] = output
        self._complete_if_ready()

    def _complete_if_ready(self) -> None:
        if len(self._outputs) == len(self._windows):
            complete_future(
                self.future, lambda: [self._assemble_section(section) for section in self._sections]
            )

    def _assemble_section(
        self, section: TokenizedSection | LatechunkError
    ) -> SectionResult | LatechunkError:
        if isinstance(section, LatechunkError):
            return section
        outputs = []
        for window in section.windows:
            if isinstance(output := self._outputs[id(window)], Unavailable):
                # The section did not cause this error, so the whole request fails.
                raise Unavailable(str(output))
            if isinstance(output, Exception):
                return LatechunkError(str(output))
            outputs.append(output)
        try:
            return self._assemble(section, outputs)
        except LatechunkError as error:
            return error
