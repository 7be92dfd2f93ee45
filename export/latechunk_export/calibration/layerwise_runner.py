"""A model's stages and their weight files: run one stage alone, or save all as one graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from latechunk.bundle.cost_model import CostModel
from latechunk.core.batch import OUTPUT_NAMES, TokenSequence, pack_sequences
from latechunk.engines.onnx_runtime import create_cpu_session
from latechunk.errors import LatechunkError
from latechunk.utils.array_types import FloatArray
from latechunk.utils.progress import track_progress
from latechunk_export.checkpoint import Weight
from latechunk_export.models.base import Architecture, Stage, Weights, format_layer_name
from latechunk_export.quantization.external_data import WeightFile
from latechunk_export.targets import TARGETS, CpuLowering, Lowering
from latechunk_export.targets.cpu.routing import FloatRouting, build_routed_stages

Observer = Callable[[Sequence[Weight], FloatArray], None]
"""Receives a projection's weights and its input activations."""

HiddenStates = list[FloatArray]
"""One `[tokens, hidden_size]` matrix per sample."""

StageFunction = Callable[[Sequence[TokenSequence], HiddenStates, Observer | None], HiddenStates]

_HIDDEN_STATES_INPUT = "states"


class LayerwiseRunner:
    """Runs `architecture` on the CPU with one stage in memory. Weight files go to `directory`."""

    def __init__(
        self, architecture: Architecture, weights: Weights, directory: Path, progress: bool
    ) -> None:
        self.stages = architecture.list_stages(weights)
        self.files = {stage.name: WeightFile(directory, stage.name) for stage in self.stages}
        """Each stage's weights, in the precision that the saved graph will have."""
        self.directory = directory
        self.architecture = architecture
        self._shared_file = WeightFile(directory, "tables")
        self._progress = progress

    def repeat_layers(self, repeat_count: int) -> None:
        """Repeat the layer stack `repeat_count` times. The copies share their weight files."""
        embedding, *layers, pooling = self.stages
        repeated = [
            replace(layer, name=format_layer_name(i))
            for i, layer in enumerate(layers * repeat_count)
        ]
        pairs = zip(repeated, layers * repeat_count, strict=True)
        self.files |= {
            repeated_layer.name: self.files[source_layer.name]
            for repeated_layer, source_layer in pairs
        }
        self.stages = [embedding, *repeated, pooling]

    def iter_stages(self, description: str) -> Iterable[Stage]:
        """Iterate over the stages, reporting progress under `description`."""
        return track_progress(self.stages, description, unit="layer", enabled=self._progress)

    def create_initial_states(self, samples: Sequence[TokenSequence]) -> HiddenStates:
        """Return empty hidden states for `samples`: the embedding stage reads none."""
        return [np.empty((0, self.architecture.hidden_size), np.float32)] * len(samples)

    def set_precision(self, name: str, *, int8: bool) -> WeightFile:
        """Replace the weight file of the stage `name` with an empty one, `int8` or float."""
        self.files[name].delete()
        self.files[name] = WeightFile(self.directory, name, int8=int8)
        return self.files[name]

    def run(self, samples: Sequence[TokenSequence], description: str) -> FloatArray:
        """Return the pooled value of every chunk in `samples`, before the head."""
        hidden_states = self.create_initial_states(samples)
        for stage in self.iter_stages(description):
            hidden_states = self.load_stage(stage)(samples, hidden_states, None)
        return np.concatenate(hidden_states)

    def load_stage(self, stage: Stage, weights: WeightFile | None = None) -> StageFunction:
        """Return a function from samples and their hidden states to the outputs of `stage`.

        `weights` defaults to the stage's own file.
        """
        weights = weights or self.files[stage.name]
        ops = CpuLowering(self._shared_file, observe=not weights.int8)
        g, ops.weights, ops.output_file = ops.graph, weights, weights
        input_shape: list[str | int] = ["rows", self.architecture.hidden_size]
        result = stage.build(ops, g.add_input(_HIDDEN_STATES_INPUT, ir.DataType.FLOAT, input_shape))
        outputs = [
            g.add_output(f"output_{index}", value, ir.DataType.FLOAT, [None, None])
            for index, value in enumerate([result, *(value for value, _ in ops.observed)])
        ]
        path = self.directory / f"{stage.name}.onnx"
        g.save(path, outputs)
        session = create_cpu_session(path)
        path.unlink()

        def run_sample(
            sample: TokenSequence, hidden_states: FloatArray, observer: Observer | None
        ) -> FloatArray:
            result: FloatArray
            result, *inputs = session.run(
                None, pack_sequences([sample]) | {_HIDDEN_STATES_INPUT: hidden_states}
            )
            if not np.isfinite(result).all():
                raise LatechunkError(f"the output of {stage.name} contains NaN or infinity")
            if observer:
                for (_, projection), x in zip(ops.observed, inputs, strict=True):
                    observer(projection, x)
            return result.copy()  # the original would keep the session's whole arena alive

        return lambda samples, hidden_states, observer: [
            run_sample(sample, x, observer)
            for sample, x in zip(samples, hidden_states, strict=True)
        ]

    def save(
        self, path: Path, target: str, *, keep_fp32: bool, routing: FloatRouting | None = None
    ) -> CostModel:
        """Write the graph for `target` to `path`, and return its cost model.

        A GPU target stores tensors in its own layout, so the CPU weight files are deleted.
        `keep_fp32` forbids 16-bit types. `routing` adds a float path to the `cpu` graph.
        """
        cpu_lowering = CpuLowering(self._shared_file)
        if routing:
            outputs = self._build_routed_graph(cpu_lowering, routing)
        else:
            outputs = self._build_graph(cpu_lowering, lambda file: file)
        if target == "cpu":
            cpu_lowering.graph.save(path, outputs)
            return cpu_lowering.cost
        ops = TARGETS[target](self._shared_file, keep_fp32=keep_fp32)
        output_files = {file: file.create_for_target(target) for file in self.files.values()}
        ops.graph.save(path, self._build_graph(ops, output_files.__getitem__))
        for file in output_files:
            file.delete()
        return cpu_lowering.cost

    def _build_graph(
        self, ops: Lowering, get_output_file: Callable[[WeightFile], WeightFile]
    ) -> list[ir.Value]:
        x = self._build_stages(ops, self.stages, ops.input_ids, get_output_file)
        return self._build_outputs(ops, x)

    def _build_routed_graph(self, lowering: CpuLowering, routing: FloatRouting) -> list[ir.Value]:
        int8_stages = self.stages[: routing.stage_count]
        float_stages = [replace(stage, name=f"{stage.name}.routed") for stage in int8_stages]
        self.files |= {stage.name: WeightFile(self.directory, stage.name) for stage in float_stages}
        x = build_routed_stages(
            lowering,
            routing,
            build_int8=lambda ops: self._build_stages(ops, int8_stages, ops.input_ids),
            build_float=lambda ops: self._build_stages(ops, float_stages, ops.input_ids),
        )
        x = self._build_stages(lowering, self.stages[routing.stage_count :], x)
        return self._build_outputs(lowering, x)

    def _build_stages(
        self,
        ops: Lowering,
        stages: Sequence[Stage],
        x: ir.Value,
        get_output_file: Callable[[WeightFile], WeightFile] = lambda file: file,
    ) -> ir.Value:
        for stage in stages:
            ops.graph.scope, ops.weights = stage.name, self.files[stage.name]
            ops.output_file = get_output_file(ops.weights)
            x = stage.build(ops, x)
        return x

    def _build_outputs(self, ops: Lowering, x: ir.Value) -> list[ir.Value]:
        g = ops.graph
        shape: list[str | int] = ["chunks", self.architecture.dimensions[-1]]
        vectors_name, pooled_name = OUTPUT_NAMES
        return [
            g.add_output(
                vectors_name, ops.head(x, self.architecture.head), ir.DataType.INT8, shape
            ),
            g.add_output(pooled_name, x, ir.DataType.FLOAT, shape),
        ]
