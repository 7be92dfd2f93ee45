"""Scripts depend on each flag's name, value count, default and choices. `flags.txt` pins them."""

from pathlib import Path

from latechunk_cli.app import COMMANDS, create_app
from latechunk_cli.parameters import iter_parameters

EXPECTED_LINES = Path(__file__).with_name("flags.txt").read_text().splitlines()


def format_nargs(parameter, is_required):
    if parameter.value_type is bool:
        return "0"
    is_optional = parameter.is_positional and not is_required
    if parameter.is_variadic:
        return "*" if is_optional or parameter.option.allow_empty else "+"
    return "?" if is_optional or parameter.option.implicit_value else "1"


def describe_parameters(names):
    """Take the flags and choices from cyclopts, so that a flag that it generates is detected."""
    _, apps, _ = create_app(names).parse_commands(list(names))
    arguments = apps[-1].assemble_argument_collection()
    parameters = iter_parameters(COMMANDS[names].function)
    for index, (argument, parameter) in enumerate(zip(arguments, parameters, strict=True), 1):
        flags = sorted(name for name in argument.names if name.startswith("-"))
        fields = [*names, "/".join(flags) or f"#{index}"]
        fields.append(f"nargs={format_nargs(parameter, argument.required)}")
        if parameter.option.accumulate:
            fields.append("repeatable")
        fields.append("required" if argument.required else f"default={parameter.default!r}")
        if argument.parameter.choices:
            fields.append(f"choices={','.join(argument.parameter.choices)}")
        yield " ".join(fields)


def test_flags_match_golden_file():
    assert (
        sorted(line for names in COMMANDS for line in describe_parameters(names)) == EXPECTED_LINES
    )
