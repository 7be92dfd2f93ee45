"""Export a checkpoint to a bundle: validate, calibrate, quantize and write."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from latechunk.bundle.canary import write_canary
from latechunk.bundle.loader import compute_checksums, list_bundle_files
from latechunk.bundle.manifest import CANARY_FILE, GRAPH_FILE, TOKENIZER_FILE, Manifest
from latechunk.core.batch import add_token_offsets, pack_sequences
from latechunk.core.requests import MIN_WINDOW, validate_range
from latechunk.errors import LatechunkError
from latechunk.text.tokenizer import Tokenizer
from latechunk.utils.atomic_write import list_files, write_atomically
from latechunk_export.calibration import datasets
from latechunk_export.calibration.calibrator import Calibrator
from latechunk_export.calibration.layerwise_runner import LayerwiseRunner
from latechunk_export.calibration.timing import quantize_for_timing
from latechunk_export.checkpoint import Checkpoint
from latechunk_export.models.fingerprint import compute_fingerprint
from latechunk_export.models.registry import detect_architecture
from latechunk_export.targets import TARGETS

StrPath = str | os.PathLike[str]

PRECISIONS = ("int8", "float")

_BFLOAT16_NOISE = 3e-4  # cosine distance that remains even if no projection is in int8


def export(
    model: StrPath,
    output: StrPath,
    *,
    target: str = "cpu",
    precision: str = "int8",
    min_cosine: float = 0.999,
    calibration: StrPath | Sequence[StrPath] | None = None,
    window: int | None = None,
    revision: str | None = None,
    adapter: str | None = None,
    document_prefix: str | None = None,
    query_prefix: str | None = None,
    layer_repeats: int = 1,
    progress: bool = True,
) -> Manifest:
    """Export `model` to the bundle `output` atomically, and return its manifest.

    Args:
        model: A Hub model id or a local directory.
        output: The bundle directory. An existing bundle is replaced only after a complete export.
        target: `cpu`, `cuda` or `cuda-w8a8`.
        precision: `int8` or `float`.
        min_cosine: Projections stay in float, the worst first, until the mean chunk cosine to float
            reaches this on held-out sentences, and no chunk has over 20 times that error. 0 turns
            both checks off, as random weights need.
        calibration: Text files or directories that replace the built-in calibration text.
        window: The bundle's default window in tokens. Defaults to the architecture's.
        revision: A branch, tag or commit on the Hub.
        adapter: The task whose LoRA adapter is merged into jina-embeddings-v3.
        document_prefix: Overrides the checkpoint's document prefix. May be empty.
        query_prefix: Overrides the checkpoint's query prefix. May be empty.
        layer_repeats: Repeat the layer stack this many times, to time a deep model from a shallow
            stand-in. Above 1, int8 weights are rounded to nearest, without GPTQ, and `min_cosine`
            is ignored.
        progress: Print progress and warnings to stderr.
    """
    _validate_choice("target", target, list(TARGETS))
    _validate_choice("precision", precision, PRECISIONS)
    if not 0 <= min_cosine < 1:
        raise LatechunkError(f"min_cosine={min_cosine} must be at least 0 and below 1")
    if layer_repeats < 1:
        raise LatechunkError(f"layer_repeats={layer_repeats} must be at least 1")
    checkpoint = Checkpoint(model, revision, adapter, document_prefix, query_prefix)
    architecture = detect_architecture(checkpoint)
    has_prefix_overrides = document_prefix is not None or query_prefix is not None
    if progress and not has_prefix_overrides and architecture.text_format.lacks_prefixes:
        print(
            f"{checkpoint.source} declares no prefixes, so the bundle has none. If the model needs "
            "them, as E5 and Nomic's do, export it with --document-prefix and --query-prefix.",
            file=sys.stderr,
        )
    max_window = min(architecture.max_window, TARGETS[target].max_tokens)
    window = min(architecture.default_window, max_window) if window is None else window
    window = validate_range("window", window, MIN_WINDOW, max_window)
    tokenizer_json = architecture.build_tokenizer_json(checkpoint)
    tokenizer = Tokenizer(tokenizer_json, architecture.text_format)
    if tokenizer.vocab_size > architecture.vocab_size:
        raise LatechunkError(
            f"{TOKENIZER_FILE} has {tokenizer.vocab_size:,} token ids, more than the model's "
            f"vocab_size={architecture.vocab_size:,}"
        )
    check_samples = datasets.create_check_samples(tokenizer, window)
    calibration_paths = [calibration] if isinstance(calibration, str | os.PathLike) else calibration
    paths = [Path(path) for path in calibration_paths or [datasets.CALIBRATION_DIRECTORY]]
    calibration_samples = datasets.create_calibration_samples(
        paths, tokenizer, architecture.trained_window
    )

    with write_atomically(Path(output), list_bundle_files) as directory:
        checkpoint.validate_tensors(architecture.list_tensors(), architecture.is_unused_tensor)
        runner = LayerwiseRunner(architecture, checkpoint.weights, directory, progress)
        canary_samples = datasets.create_canary_samples(
            datasets.create_check_samples(tokenizer, architecture.trained_window)
        )
        accuracy = routing = None
        if precision == "int8" and layer_repeats > 1:
            with ThreadPoolExecutor(1) as executor:
                fingerprint_future = executor.submit(
                    compute_fingerprint, checkpoint, architecture, layer_repeats, progress
                )
                pooled, cosine_distance = quantize_for_timing(
                    runner, calibration_samples, canary_samples, layer_repeats
                )
            fingerprint = fingerprint_future.result()
            runner.repeat_layers(layer_repeats)
        else:
            fingerprint = compute_fingerprint(checkpoint, architecture, layer_repeats, progress)
            if precision == "int8":
                calibrator = Calibrator(runner, check_samples)
                accuracy = calibrator.quantize(calibration_samples, min_cosine)
                if target == "cpu":
                    routing = calibrator.create_routing(window, min_cosine)
                if routing and progress:
                    print(routing.format_summary(), file=sys.stderr)
            cosine_distance = 1 - accuracy.mean_cosine if accuracy else 0
            runner.repeat_layers(layer_repeats)
            pooled = runner.run(canary_samples, "Writing")
        # Other hardware rounds differently, and int8 amplifies that up to its quantization noise.
        tolerance = 3 * cosine_distance
        if precision == "int8" and target != "cpu":
            tolerance = max(tolerance, _BFLOAT16_NOISE)
        inputs = pack_sequences(canary_samples)
        if target == "cuda":
            inputs = add_token_offsets(inputs)
        write_canary(directory / CANARY_FILE, inputs, pooled, 1 - max(tolerance, 1e-5))
        cost_model = runner.save(
            directory / GRAPH_FILE, target, keep_fp32=precision == "float", routing=routing
        )
        (directory / TOKENIZER_FILE).write_text(tokenizer_json, encoding="utf-8")
        manifest = Manifest(
            source=checkpoint.source,
            revision=checkpoint.revision,
            architecture=architecture.model_type,
            target=target,
            precision=precision,
            fingerprint=fingerprint,
            text_format=architecture.text_format,
            head=architecture.head,
            dimensions=architecture.dimensions,
            window=window,
            max_window=max_window,
            accuracy=accuracy,
            cost_model=cost_model,
            checksums=compute_checksums(directory, list_files(directory)),
            layer_repeats=layer_repeats,
            adapter=adapter,
            only_for=architecture.only_for,
            has_prefix_overrides=has_prefix_overrides,
        )
        manifest.write(directory)
    return manifest


def _validate_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise LatechunkError(f"{name}={value!r} is not one of: {', '.join(choices)}")
