"""Translate a command's `Option` annotations into cyclopts parameters."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from cyclopts import Group, Parameter, Token, validators

from latechunk.utils.options import Option


@dataclasses.dataclass(frozen=True)
class CommandParameter:
    """A positional argument or a flag."""

    name: str
    option: Option
    hint: Any
    default: Any
    is_positional: bool

    @property
    def is_sequence(self) -> bool:
        return get_origin(_unwrap_union(self.hint)) is Sequence

    @property
    def value_type(self) -> Any:
        """The type of a single value."""
        hint = _unwrap_union(self.hint)
        return _unwrap_union(get_args(hint)[0]) if self.is_sequence else hint

    @property
    def flags(self) -> tuple[str, ...]:
        if self.is_positional:
            return ()
        flag = ("-" if len(self.name) == 1 else "--") + self.name.replace("_", "-")
        return (flag, self.option.short_flag) if self.option.short_flag else (flag,)

    @property
    def is_variadic(self) -> bool:
        return self.is_sequence and not self.option.single_value

    def to_cyclopts(self) -> inspect.Parameter:
        option, is_switch = self.option, self.value_type is bool
        groups = [
            _get_help_group(
                option.group or ("Positional arguments" if self.is_positional else "Options")
            )
        ]
        if option.exclusive_group:
            groups.append(_get_exclusive_group(option.exclusive_group))
        metavar = option.metavar
        if self.is_variadic and not self.is_positional:
            metavar = f"{metavar or ('NAME' if option.choices else 'N')}..."
            metavar = f"[{metavar}]" if option.allow_empty else metavar
        has_default = self.default not in (None, inspect.Parameter.empty, "", ()) and not is_switch
        parameter = Parameter(
            self.flags or metavar,
            help=option.help,
            metavar=None if self.is_positional else metavar,
            group=groups,
            choices=option.choices,
            show_default=_format_default if has_default else False,
            converter=None if is_switch else lambda _, tokens: self._convert_tokens(tokens),
            consume_multiple=(0 if option.allow_empty else 1, None) if self.is_variadic else None,
            negative=(),
            json_list=False,
        )
        return inspect.Parameter(
            self.name,
            inspect.Parameter.POSITIONAL_ONLY
            if self.is_positional
            else inspect.Parameter.KEYWORD_ONLY,
            default=self.default,
            annotation=Annotated[self.hint, parameter],
        )

    def _convert_tokens(self, tokens: Sequence[Token]) -> Any:
        # The default conversion would round "1.5" to an int, and read "none" as None.
        parse = self.option.parse or self.value_type
        values = [parse(token.value) for token in tokens]
        return values if self.is_sequence else values[0]


def iter_parameters(command: Callable[..., object]) -> Iterator[CommandParameter]:
    """Yield the parameters of `command`.

    `**options: Annotated[Any, Config, ...]` stands for the `Option` fields of those dataclasses,
    except those that `command` declares itself.
    """
    declared = dict(inspect.signature(command).parameters)
    if options := declared.pop("options", None):
        for config_type in get_args(options.annotation)[1:]:
            for name, field in inspect.signature(config_type).parameters.items():
                declared.setdefault(name, field)
    for name, parameter in declared.items():
        if get_origin(parameter.annotation) is not Annotated:
            continue
        hint, *metadata = get_args(parameter.annotation)
        [option] = (entry for entry in metadata if isinstance(entry, Option))
        is_positional = parameter.kind is parameter.POSITIONAL_ONLY
        yield CommandParameter(name, option, hint, parameter.default, is_positional)


def _unwrap_union(hint: Any) -> Any:
    if get_origin(hint) in (Union, UnionType):
        hint = next(member for member in get_args(hint) if member is not NoneType)
    return str if get_origin(hint) is Literal else hint


def _format_default(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


@cache
def _get_help_group(title: str) -> Group:
    return Group(title, sort_key={"Positional arguments": 0, "Options": 1}.get(title, 2))


@cache
def _get_exclusive_group(_name: str) -> Group:
    return Group(validator=validators.mutually_exclusive)
