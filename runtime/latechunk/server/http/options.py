"""The settings of the HTTP API. `serve` imports this module for its flags, so it stays light."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from latechunk.utils.options import Option

_TeiOption = partial(Option, group="TEI routes")

_DEFAULT_MODEL = _TeiOption(
    "The repository name of the model for requests that name none. Default: the only model, or "
    "latechunk.",
    "NAME",
)
_DEFAULT_PROMPT_NAME = _TeiOption(
    "The prefix for requests without prompt_name: query or document. Default: none.",
    "NAME",
    exclusive_group="prompt",
)
_DEFAULT_PROMPT = _TeiOption(
    "The text to prepend for requests without prompt_name.", "TEXT", exclusive_group="prompt"
)
_TEI_V1_EMBEDDINGS = _TeiOption("Serve /v1/embeddings as TEI does, without the document prefix.")


@dataclass(frozen=True)
class HttpOptions:
    """Each field that is `Annotated` with an `Option` is a flag of `serve`."""

    default_model: Annotated[str | None, _DEFAULT_MODEL] = None
    default_prompt_name: Annotated[str | None, _DEFAULT_PROMPT_NAME] = None
    default_prompt: Annotated[str | None, _DEFAULT_PROMPT] = None
    tei_v1_embeddings: Annotated[bool, _TEI_V1_EMBEDDINGS] = False
