"""Small batches replay a CUDA graph, since their kernels take longer to launch than to run."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from latechunk.core.batch import INPUT_IDS, SEQUENCE_OFFSETS, PackedBatch
from latechunk.engines.pytorch.batch_metadata import BatchMetadata, StaticShape, create_probe_inputs
from latechunk.engines.pytorch.size_classes import MAX_GRAPH_ROWS

# An empty sequence still launches programs, so each row count has a shape with only a few.
STATIC_SHAPES = sorted(
    {
        StaticShape(row_count, sequence_count + 1)
        for row_count in (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1280, MAX_GRAPH_ROWS)
        for sequence_count in (2, row_count // 8)
    }
)


def find_static_shape(inputs: PackedBatch, shapes: Sequence[StaticShape]) -> StaticShape | None:
    """Return the first of `shapes` that holds the batch and one more sequence for its padding."""
    row_count, sequence_count = len(inputs[INPUT_IDS]), len(inputs[SEQUENCE_OFFSETS])
    return next(
        (x for x in shapes if x.row_count >= row_count and x.sequence_count >= sequence_count), None
    )


class CudaGraphRunner:
    def __init__(
        self,
        encode: Callable[[BatchMetadata], Tensor],
        shapes: Sequence[StaticShape],
        device: torch.device,
    ) -> None:
        self._graphs: dict[
            StaticShape | None, tuple[torch.cuda.CUDAGraph, BatchMetadata, Tensor]
        ] = {}
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        output = None
        for shape in sorted(shapes, reverse=True):  # smaller graphs reuse the largest one's memory
            inputs = create_probe_inputs([shape.row_count], vocab_size=1)
            batch = BatchMetadata.from_inputs(inputs, shape).copy_to(device)
            hidden_states = encode(batch)  # a library may compile on its first call
            output = hidden_states if output is None else output[: shape.row_count]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output.copy_(encode(batch))
            self._graphs[shape] = graph, batch, output

    def encode(self, batch: BatchMetadata) -> Tensor:
        """The result is valid until the next call."""
        graph, static_batch, hidden_states = self._graphs[batch.static_shape]
        static_batch.overwrite_sequences(batch)
        graph.replay()
        return hidden_states
