"""`latechunk deploy`."""

from pathlib import Path
from typing import Annotated, Any

from latechunk.server.config import ServerConfig
from latechunk.utils.options import Option, parse_positive_int


def write_repository(
    bundle: Annotated[Path, Option("The bundle directory.", "BUNDLE")],
    /,
    *,
    output: Annotated[Path, Option("The repository directory.", "REPOSITORY", short_flag="-o")],
    name: Annotated[str, Option("The model's name in the repository.", "NAME")] = "latechunk",
    version: Annotated[
        int | None,
        Option(
            "The version to write and serve. Other versions are kept. Default: replace the served "
            "version, or 1 for a new model.",
            "N",
            parse_positive_int,
        ),
    ] = None,
    **options: Annotated[Any, ServerConfig],
) -> None:
    """Add a bundle to a standard Triton model repository, as a model or a version of one."""
    from latechunk.server import repository

    model = repository.deploy_bundle(
        bundle, output, ServerConfig(**options), name=name, version=version
    )
    print(f"Wrote {output}: it serves version {model.version} of the model {model.name}")
