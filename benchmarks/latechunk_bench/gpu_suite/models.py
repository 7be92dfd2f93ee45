"""The stand-in models that the suite times. As a program, it exports one: NAME TARGET DIRECTORY."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latechunk_export import export, write_stand_in

QUERY = "1x16"


@dataclass(frozen=True)
class StandIn:
    """A few layers, repeated to the real depth. Each repeat has its own device memory."""

    shape: str
    layer_count: int
    layer_repeats: int
    sizes: dict[str, Any]
    workloads: tuple[str, ...]
    """COUNTxTOKENS, each one batch."""


STAND_INS = {
    "9b": StandIn("9b", 4, 8, {}, ("1x32768", "32x512", "8x2048", QUERY, "1x512", "32x16")),
    "modernbert": StandIn(
        "modernbert-tiny",
        11,
        2,
        {"hidden_size": 768, "intermediate_size": 1152, "num_attention_heads": 12},
        ("2x8192", "32x512", "128x128", QUERY),
    ),
    "minilm": StandIn(
        "bert-tiny",
        3,
        2,
        {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12},
        ("32x512", "128x128", QUERY),
    ),
    "tiny": StandIn("tiny", 4, 2, {}, ("2x64", QUERY)),
}


def get_bundle_path(directory: Path, name: str, target: str) -> Path:
    return directory / f"{name}-{target}"


def export_stand_in(name: str, target: str, directory: Path) -> None:
    model, bundle = STAND_INS[name], get_bundle_path(directory, name, target)
    checkpoint = write_stand_in(
        f"{bundle}-checkpoint",
        model.shape,
        layers=model.layer_count,
        dtype="bfloat16",
        **model.sizes,
    )
    export(
        checkpoint,
        bundle,
        target=target,
        min_cosine=0,
        layer_repeats=model.layer_repeats,
        progress=False,
    )


if __name__ == "__main__":
    export_stand_in(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
