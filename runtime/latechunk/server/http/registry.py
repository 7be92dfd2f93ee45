"""Resolve the model names in requests."""

from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

from fastapi import HTTPException

from latechunk.errors import LatechunkError, Unavailable
from latechunk.protocol import MODEL_NAME
from latechunk.server.http.schemas import InputType
from latechunk.server.http.served_model import ServedModel


class ModelSelection(NamedTuple):
    model: ServedModel
    input_type: InputType | None = None
    """Implied by the suffix `:query` or `:document`, for adapters that cannot send the field."""


class ModelRegistry:
    """Maps each accepted name to exactly one of `models`.

    `default_name` selects the model for TEI requests that name none. Without it, that is the only
    model, or else the one with the default repository name.
    """

    def __init__(self, models: Sequence[ServedModel], default_name: str | None) -> None:
        self.models = models
        by_name = {model.name: model for model in models}
        if default_name is not None and default_name not in by_name:
            raise LatechunkError(
                f"--default-model={default_name} must be one of {', '.join(by_name)}"
            )
        self._default = models[0] if len(models) == 1 else by_name.get(default_name or MODEL_NAME)
        names = {
            name: model
            for model in models
            for name in self._list_names(model)
            if self._find_owner(name) is model
        }
        self._names = list(names)
        self._selections = {name: ModelSelection(model) for name, model in names.items()}
        for input_type in get_args(InputType):
            for name, model in names.items():
                selection = ModelSelection(model, input_type)
                self._selections.setdefault(f"{name}:{input_type}", selection)

    def find_model(self, name: str) -> ModelSelection | None:
        return self._selections.get(name)

    def select_model(self, name: str | None) -> ModelSelection:
        """Return the model `name`, or the default model for None. An unknown `name` is a 404."""
        if name is None and self._default:
            return ModelSelection(self._default)
        if name is not None and (selection := self.find_model(name)):
            return selection
        cause = (
            "this server has no default model, so end the base URL in /models/NAME, one of"
            if name is None
            else f"this server does not serve the model {name[:200]!r}, only"
        )
        raise HTTPException(404, f"{cause} {', '.join(self._names)}")

    def create_card(self, name: str) -> dict[str, Any]:
        model, input_type = self.select_model(name)
        return model.create_card(name, input_type)

    def list_cards(self) -> list[dict[str, Any]]:
        """Return a model object for each name, with and without a suffix."""
        return [self.create_card(name) for name in self._selections]

    def check_health(self) -> None:
        """Block until every model has responded. Raise `Unavailable` for the first that fails."""
        for model in self.models:
            check_model_health(model)

    def _list_names(self, model: ServedModel) -> list[str]:
        is_unnamed = model.name == MODEL_NAME and len(self.models) == 1
        return [*([] if is_unnamed else [model.name]), *model.source_names, *model.aliases]

    def _find_owner(self, name: str) -> ServedModel | None:
        """Return the model that `name` denotes, or None if it is ambiguous.

        A repository name has precedence over an alias, and that over a checkpoint's name. Among
        equals the default model keeps the name, so that a second deployment changes no vector.
        """
        for owners in (
            [model for model in self.models if name == model.name],
            [model for model in self.models if name in model.aliases],
            [model for model in self.models if name in model.source_names],
        ):
            if len(owners) == 1:
                return owners[0]
            if owners:
                return self._default if self._default in owners else None
        return None


def check_model_health(model: ServedModel) -> None:
    """Block until the engine of `model` responds. One with a full queue is healthy."""
    try:
        model.client.get_status()
    except LatechunkError as error:
        raise Unavailable(f"the model {model.name} is unavailable: {error}") from error
