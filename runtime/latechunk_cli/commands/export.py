"""`latechunk export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from latechunk.utils.options import (
    DEFAULT_MODEL,
    Option,
    parse_positive_int,
)


def export_bundle(
    model: Annotated[
        str, Option("A Hugging Face Hub name or a checkpoint directory.", "MODEL")
    ] = DEFAULT_MODEL,
    /,
    *,
    output: Annotated[Path, Option("The bundle directory.", "BUNDLE", short_flag="-o")],
    target: Annotated[
        str, Option("The target engine.", choices=("cpu", "cuda", "cuda-w8a8"))
    ] = "cpu",
    precision: Annotated[
        str, Option("The precision of the weights.", choices=("int8", "float"))
    ] = "int8",
    min_cosine: Annotated[
        float,
        Option(
            "Keep projections in float until the mean chunk cosine reaches this threshold and no "
            "chunk exceeds 20 times that error. 0 disables both checks, for random weights."
        ),
    ] = 0.999,
    calibration: Annotated[
        Sequence[Path] | None,
        Option(
            "Text files or directories for calibration. Default: built-in text.",
            "PATH",
            accumulate=True,
        ),
    ] = None,
    window: Annotated[
        int | None,
        Option(
            "The bundle's default window for documents. Default: the model's.",
            parse=parse_positive_int,
        ),
    ] = None,
    revision: Annotated[str | None, Option("A branch, tag or commit on the Hub.")] = None,
    adapter: Annotated[
        str | None,
        Option("A LoRA adapter of jina-embeddings-v3, such as retrieval.passage.", "TASK"),
    ] = None,
    document_prefix: Annotated[
        str | None,
        Option("The document prefix, or '' for none. Default: the checkpoint's.", "TEXT"),
    ] = None,
    query_prefix: Annotated[
        str | None, Option("The query prefix, or '' for none. Default: the checkpoint's.", "TEXT")
    ] = None,
    layer_repeats: Annotated[
        int,
        Option(
            "Repeat the layers, to benchmark a deep model from a shallow stand-in.",
            parse=parse_positive_int,
        ),
    ] = 1,
) -> None:
    """Export a checkpoint to a bundle: an ONNX graph that includes pooling and the head."""
    import latechunk_export

    manifest = latechunk_export.export(
        model,
        output,
        target=target,
        precision=precision,
        min_cosine=min_cosine,
        calibration=calibration,
        window=window,
        revision=revision,
        adapter=adapter,
        document_prefix=document_prefix,
        query_prefix=query_prefix,
        layer_repeats=layer_repeats,
    )
    size_bytes = sum((output / name).stat().st_size for name in manifest.checksums)
    print(f"Wrote {output}: {manifest.precision} for {manifest.target}, {size_bytes / 1e6:,.0f} MB")
    print(f"Prefixes: {manifest.text_format.format_prefixes()}")
    if accuracy := manifest.accuracy:
        print(
            f"Chunk cosine to float on held-out text: mean {accuracy.mean_cosine:.5f}, "
            f"minimum {accuracy.min_cosine:.5f}"
        )
        print(f"Layers kept in float: {', '.join(accuracy.float_layers) or 'none'}")
