"""`latechunk stand-in`."""

from pathlib import Path
from typing import Annotated

from latechunk.utils.options import SEED, Option, parse_positive_int

_ARCHITECTURES = ("modernbert", "qwen3", "nemotron", "bert", "xlm-roberta", "jina")
_SHAPES = ("tiny", "9b", *(f"{architecture}-tiny" for architecture in _ARCHITECTURES))


def write_checkpoint(
    *,
    output: Annotated[Path, Option("The checkpoint directory.", "DIRECTORY", short_flag="-o")],
    shape: Annotated[str, Option("The architecture and size.", choices=_SHAPES)] = "tiny",
    layers: Annotated[
        int | None,
        Option("The layer count. Default: 32 for 9b, otherwise 4.", parse=parse_positive_int),
    ] = None,
    vocabulary: Annotated[
        int | None, Option("The vocabulary size. Default: the shape's.", parse=parse_positive_int)
    ] = None,
    seed: Annotated[int, SEED] = 0,
    outliers: Annotated[bool, Option("Produce activations that overflow float16.")] = False,
    deltanet_outliers: Annotated[
        bool, Option("Add outlier channels that int8 cannot represent to DeltaNet's out_proj.")
    ] = False,
    dtype: Annotated[
        str, Option("The data type of the stored weights.", choices=("float32", "bfloat16"))
    ] = "float32",
) -> None:
    """Write a checkpoint with random weights in a real model's layout, for tests and benchmarks."""
    from latechunk_export import write_stand_in

    write_stand_in(
        output,
        shape,
        layers=layers,
        seed=seed,
        outliers=outliers,
        deltanet_outliers=deltanet_outliers,
        dtype=dtype,
        progress=True,
        **({"vocab_size": vocabulary} if vocabulary else {}),
    )
    print(f"Wrote {output}. Its weights are random: export it with --min-cosine 0.")
