"""Convert between dataclasses and stored formats: files, the wire and the fingerprint.

Each field declares its key, as in `window: Annotated[int, Key("window")]`, so no format depends on
a Python name. Changing a key changes a format: `tests/released` pins them all.
"""

import dataclasses
from collections.abc import Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints


@dataclasses.dataclass(frozen=True)
class Key:
    """The name under which a dataclass field is stored."""

    name: str


@cache
def get_stored_fields(cls: type) -> Mapping[str, dataclasses.Field[Any]]:
    """Return the fields of the dataclass `cls` by stored key, in declaration order.

    Raises:
        TypeError: A field has no `Key`, or has the same one as another field.
    """
    hints = get_type_hints(cls, include_extras=True)
    fields = {}
    for field in dataclasses.fields(cls):
        keys = [item.name for item in get_args(hints[field.name]) if isinstance(item, Key)]
        if len(keys) != 1 or keys[0] in fields:
            raise TypeError(f"{cls.__name__}.{field.name} must be Annotated with one unique Key")
        fields[keys[0]] = field
    return fields


def to_stored(instance: object) -> dict[str, Any]:
    """Return the values of the dataclass `instance` by stored key, converting nested ones too."""
    cls: type = type(instance)
    fields = get_stored_fields(cls).items()
    return {key: _convert_value(getattr(instance, field.name)) for key, field in fields}


def _convert_value(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, (list, tuple)):
        return list(map(_convert_value, value))
    if isinstance(value, dict):
        return {key: _convert_value(item) for key, item in value.items()}
    return to_stored(value) if dataclasses.is_dataclass(value) else value


def from_stored[T](cls: type[T], values: Mapping[str, Any], name: str = "the object") -> T:
    """Build the dataclass `cls` from `values` by stored key, without converting values.

    Raises:
        TypeError: `values`, which the message calls `name`, has an unknown key or lacks one.
    """
    if not isinstance(values, Mapping):
        raise TypeError(f"{name} must be a mapping, not {values!r:.100}")
    dataclass_type: type = cls
    fields = get_stored_fields(dataclass_type)
    if unknown := values.keys() - fields.keys():
        raise TypeError(f"{name} has the unknown field {min(unknown)!r:.100}")
    for key, field in fields.items():
        if key not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise TypeError(f"{name} lacks the field {key!r}")
    return cls(**{fields[key].name: value for key, value in values.items()})


def parse_fields[T](cls: type[T], fields: object, name: str) -> T:
    """Build the dataclass `cls` from `fields` recursively, checking each value's type.

    An error gives the path of the value, starting from `name`.

    Raises:
        TypeError: A field is missing or unknown, or its value has another type.
    """
    result: T = _parse_value(cls, fields, name)
    return result


def _parse_value(annotation: Any, value: Any, name: str) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        if value is None and NoneType in arguments:
            return None
        [annotation] = (argument for argument in arguments if argument is not NoneType)
        return _parse_value(annotation, value, name)
    if origin is Literal and value in arguments:
        return value
    if origin is list and isinstance(value, list):
        return [_parse_value(arguments[0], item, f"{name}[{i}]") for i, item in enumerate(value)]
    if origin is tuple and isinstance(value, list) and len(value) == len(arguments):
        return tuple(
            _parse_value(item_type, value[i], f"{name}[{i}]")
            for i, item_type in enumerate(arguments)
        )
    if origin is dict and isinstance(value, dict):
        return {k: _parse_value(arguments[1], item, f"{name}[{k!r}]") for k, item in value.items()}
    if (
        isinstance(annotation, type)
        and dataclasses.is_dataclass(annotation)
        and type(value) is dict
    ):
        hints = get_type_hints(annotation)
        parsed = {
            key: _parse_value(hints[field.name], value[key], f"{name}.{key}")
            for key, field in get_stored_fields(annotation).items()
            if key in value
        }
        return from_stored(annotation, value | parsed, name)
    if type(value) is annotation or (annotation is float and type(value) is int):
        return value
    expected = annotation if origin else annotation.__name__
    raise TypeError(f"{name}={value!r:.100} must be {expected}")
