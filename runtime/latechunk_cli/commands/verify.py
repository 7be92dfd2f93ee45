"""`latechunk verify`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from latechunk.errors import LatechunkError
from latechunk.utils.options import CHECKPOINT, DEVICES, SERVER_MODEL, Option
from latechunk_cli.models import open_model


def verify_bundle(
    bundle: Annotated[Path, Option("The bundle directory.", "BUNDLE")],
    /,
    *,
    server: Annotated[
        str | None, Option("Verify this server, which serves BUNDLE.", "HOST:PORT")
    ] = None,
    server_model: Annotated[str | None, SERVER_MODEL] = None,
    devices: Annotated[Sequence[str] | None, DEVICES] = None,
    reference: Annotated[
        Path | None, Option("Reference vectors from the model publisher's code.", "FILE")
    ] = None,
    checkpoint: Annotated[str | None, CHECKPOINT] = None,
    text: Annotated[
        Sequence[Path] | None, Option("The documents. Default: built-in text.", "PATH")
    ] = None,
    min_cosine: Annotated[
        float | None,
        Option(
            "The cosine threshold. Default: 0.99999 for every chunk of a float bundle, and a mean "
            "of 0.999 for int8."
        ),
    ] = None,
) -> int:
    """Compare the vectors of a bundle or a server with those of transformers."""
    from latechunk.bundle.manifest import Manifest
    from latechunk_bench.reference import verify as checks

    manifest = Manifest.read(bundle)
    with open_model(str(bundle), server, devices, server_model=server_model) as model:
        if model.info.fingerprint != manifest.fingerprint:
            raise LatechunkError(
                f"{server} serves {model.info.name}, in another vector space than {bundle}"
            )
        if reference:
            expected = checks.read_reference(reference)
        else:
            expected = checks.compute_transformers_reference(manifest, checkpoint, text)
        result = checks.compare_with_reference(model, expected, min_cosine)
    print(result)
    return 0 if result.passed else 1
