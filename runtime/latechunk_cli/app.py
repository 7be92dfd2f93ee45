"""The command tree, and parsing with cyclopts."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from cyclopts import App, CycloptsError, UnusedCliTokensError

from latechunk.errors import require_extra
from latechunk.server.auth import API_KEY_VARIABLE
from latechunk.utils.atomic_write import require_local_path
from latechunk.utils.options import Option
from latechunk.utils.terminal import sanitize_message
from latechunk.version import __version__
from latechunk_cli.commands import (
    bench,
    delete,
    deploy,
    embed,
    engine,
    evaluate,
    export,
    gpu_suite,
    install_triton,
    search,
    serve,
    stand_in,
    verify,
)
from latechunk_cli.parameters import iter_parameters
from latechunk_cli.tokens import UsageError, normalize_tokens

_SHELL = Option("The target shell.", "SHELL", choices=("bash", "zsh", "fish"))


@dataclass(frozen=True)
class Command:
    """`function` implements the command, and `extra` installs its dependencies."""

    function: Callable[..., int | None]
    extra: str

    def create_handler(self) -> Callable[..., int | None]:
        """Wrap `function` in the signature that cyclopts parses."""

        def run_command(*args: Any, **kwargs: Any) -> int | None:
            for value in (*args, *kwargs.values()):
                if isinstance(value, Path):
                    require_local_path(value)
            with require_extra(self.extra):
                return self.function(*args, **kwargs)

        parameters = [parameter.to_cyclopts() for parameter in iter_parameters(self.function)]
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {entry.name: entry.annotation for entry in parameters}
        return run_command


def print_completion(shell: Annotated[str, _SHELL], /) -> None:
    """Print a shell completion script."""
    print(create_app().generate_completion(shell=cast(Literal["bash", "zsh", "fish"], shell)))


COMMANDS = {
    ("export",): Command(export.export_bundle, "cpu"),
    ("stand-in",): Command(stand_in.write_checkpoint, "cpu"),
    ("verify",): Command(verify.verify_bundle, "cpu,bench"),
    ("deploy",): Command(deploy.write_repository, "cpu"),
    ("serve",): Command(serve.run_server, "cpu,triton"),
    ("install-triton",): Command(install_triton.install_triton, "cpu,triton"),
    ("engine",): Command(engine.run_engine, "cpu"),
    ("embed",): Command(embed.embed_corpus, "cpu"),
    ("delete",): Command(delete.delete_documents, "cpu"),
    ("search",): Command(search.search_index, "cpu"),
    ("bench",): Command(bench.run_benchmark, "cpu,bench"),
    ("gpu-suite",): Command(gpu_suite.run_gpu_suite, "cpu,w8a8,bench"),
    ("eval", "retrieval"): Command(evaluate.evaluate_retrieval, "cpu,bench"),
    ("eval", "needle"): Command(evaluate.evaluate_needles, "cpu,bench"),
    ("eval", "generate"): Command(evaluate.generate_dataset, "cpu,bench"),
    ("completion",): Command(print_completion, "cpu"),
}


def create_app(selected: tuple[str, ...] | None = None) -> App:
    """Build the command tree. With `selected`, a key of `COMMANDS`, add only that command."""
    app = App(
        "latechunk",
        "Contextual embeddings: export, serve, embed and measure.",
        version=__version__,
        help_format="plaintext",
        print_error=False,
        exit_on_error=False,
    )
    evaluations = App(
        "eval", "Measure retrieval quality.", version_flags=(), sort_key=len(COMMANDS)
    )
    app.command(evaluations)
    for index, (names, command) in enumerate(COMMANDS.items()):
        if selected in (None, names):
            parent = evaluations if names[0] == "eval" else app
            parent.command(
                command.create_handler(),
                names[-1],
                help=inspect.getdoc(command.function),
                version_flags=(),
                sort_key=index,
            )
    if selected == ("serve",):
        app.help_epilogue = (
            f"With {API_KEY_VARIABLE} or --api-keys-file, every port requires a key to embed."
        )
    return app


def parse_command(arguments: list[str]) -> partial[int | None]:
    """Bind `arguments` to their command. On a usage error, print it and exit with status 2."""
    names = next((names for names in COMMANDS if tuple(arguments[: len(names)]) == names), None)
    try:
        if names:
            parameters = list(iter_parameters(COMMANDS[names].function))
            arguments = [*names, *normalize_tokens(arguments[len(names) :], parameters)]
        elif arguments in ([], ["eval"]):
            raise UsageError("a command is required")
        handler, bound, _ = create_app(names).parse_args(arguments)
    except (CycloptsError, UsageError) as error:
        message = str(error)
        if isinstance(error, UnusedCliTokensError):
            message = f"unrecognized arguments: {' '.join(error.unused_tokens or ())}"
        program = " ".join(["latechunk", *(names or ["eval"] * (arguments[:1] == ["eval"]))])
        # The message can quote file names from a shell's glob.
        print(f"{program}: error: {sanitize_message(message)}", file=sys.stderr)
        print(f"Run `{program} --help` for usage.", file=sys.stderr)
        raise SystemExit(2) from None
    bound.apply_defaults()
    return partial(handler, *bound.args, **bound.kwargs)
