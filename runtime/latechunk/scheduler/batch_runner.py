"""Run one batch, and isolate the sequences that fail."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from latechunk.core.batch import ModelOutput, TokenSequence, pack_sequences, unpack_output
from latechunk.engines.base import Engine, is_out_of_memory
from latechunk.errors import LatechunkError, Unavailable
from latechunk.utils.logs import log_event

_logger = logging.getLogger(__name__)


def run_batch(
    engine: Engine, sequences: Sequence[TokenSequence], prepared: Any = None
) -> list[ModelOutput | Exception]:
    """Return an output or an error for each of `sequences`, computed on `engine`.

    `prepared` is the result of `engine.prepare` for them, if it is available. A failed batch is
    bisected until the failing sequence runs alone. So is a batch with a NaN, which a masked matmul
    can propagate to other sequences.

    Raises:
        Unavailable: The engine no longer passes the canary check.
    """
    try:
        output = engine.compute(prepared or engine.prepare(pack_sequences(sequences)))
    except Exception as error:  # its traceback holds device memory, so retry outside this block
        reason, is_allocation_failure = str(error), is_out_of_memory(error)
        cause = "out_of_memory" if is_allocation_failure else type(error).__name__
    else:
        if len(sequences) == 1 or np.isfinite(output.pooled).all():
            return [*unpack_output(output, sequences)]
        cause = "not_finite"
    midpoint, token_count = len(sequences) // 2, sum(len(sequence.ids) for sequence in sequences)
    log_event(
        _logger,
        logging.WARNING,
        "batch_bisected" if midpoint else "sequence_failed",
        cause=cause,
        device=engine.device,
        sequences=len(sequences),
        tokens=token_count,
    )
    if midpoint:
        return run_batch(engine, sequences[:midpoint]) + run_batch(engine, sequences[midpoint:])
    try:
        engine.check_canary()
    except Exception:
        raise Unavailable(f"the engine failed on {engine.device}: {reason}") from None
    if is_allocation_failure:
        reason = f"{engine.device} is out of memory for {token_count:,} tokens. Lower the window."
    return [LatechunkError(f"the engine failed: {reason}")]
