"""Rewrite a command's tokens into a form that cyclopts binds as argparse does.

Without this, cyclopts rejects `--dim 64`, a repeated flag and the query `-5 degrees`, and reads
`docs` in `--devices=cpu docs` as a device.
"""

import re
from collections import deque
from collections.abc import Collection, Sequence

from latechunk_cli.parameters import CommandParameter

_HELP_FLAGS = ("-h", "--help")


class UsageError(Exception):
    """The command line is invalid."""


def normalize_tokens(tokens: Sequence[str], parameters: Sequence[CommandParameter]) -> list[str]:
    """Return `tokens` as `--flag=value ... -- positional ...`, for a command with `parameters`."""
    by_flag = {flag: parameter for parameter in parameters for flag in parameter.flags}
    flags = [*by_flag, *_HELP_FLAGS]
    flag_tokens: dict[str, list[str]] = {}
    positionals: list[str] = []
    pending = deque(tokens)
    while pending and (token := pending.popleft()) != "--":
        flag, attached_value = _split_flag(token, flags)
        if flag is None:
            positionals.append(token)
            continue
        if flag in _HELP_FLAGS:
            return [flag]
        if flag not in by_flag:  # cyclopts reports it, with suggestions
            return [token]
        parameter = by_flag[flag]
        flag, option, is_switch = parameter.flags[0], parameter.option, parameter.value_type is bool
        values = [] if attached_value is None else [attached_value]
        if is_switch and values:
            raise UsageError(f"{flag} takes no value, but got {attached_value!r}")
        if not is_switch and not values:
            while pending and _split_flag(pending[0], flags)[0] is None:
                values.append(pending.popleft())
                if not parameter.is_variadic:
                    break
            if not values and option.implicit_value:
                values.append(option.implicit_value)
            if not values and not option.allow_empty:
                raise UsageError(f"{flag} requires a value")
        previous = flag_tokens.get(flag, []) if option.accumulate else []
        flag_tokens[flag] = previous + ([f"{flag}={value}" for value in values] or [flag])
    normalized = [token for group in flag_tokens.values() for token in group]
    return [*normalized, "--", *positionals, *pending]


def _split_flag(token: str, flags: Collection[str]) -> tuple[str | None, str | None]:
    """Return the unabbreviated flag in `token`, or None for a value, and its attached value."""
    if not token.startswith("-") or token == "-":
        return None, None
    name, separator, value = token.partition("=")
    attached_value = value if separator else None
    if name in flags or token == "--":
        return name, attached_value
    if token[:2] in flags:
        return token[:2], token[2:]
    if matches := [flag for flag in flags if name.startswith("--") and flag.startswith(name)]:
        if len(matches) > 1:
            raise UsageError(f"{name} is ambiguous: it matches {', '.join(matches)}")
        return matches[0], attached_value
    is_value = " " in token or re.match(r"-\.?\d", token)
    return None if is_value else token, None
