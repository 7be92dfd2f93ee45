import json
import shlex
import subprocess
from pathlib import Path

import pytest

from latechunk import __version__
from latechunk_cli import main
from latechunk_cli.app import parse_command


@pytest.mark.parametrize(
    ("command_line", "positionals", "options"),
    [
        (
            "bench --workloads a b --concurrency",
            [None],
            {"workloads": ["a", "b"], "concurrency": []},
        ),
        ("bench --workloads a --workloads b", [None], {"workloads": ["b"]}),
        ("bench --workloads '[\"a\"]' a,b", [None], {"workloads": ['["a"]', "a,b"]}),
        ("bench --peers --serving --triton", [None], {"peers": [], "serving": 120, "triton": True}),
        ("bench b --serving 3", ["b"], {"serving": 3, "peers": None}),
        (
            "embed --devices=cpu docs - -oindex",
            [["docs", "-"]],
            {"devices": ["cpu"], "output": Path("index")},
        ),
        (
            "embed a -o i --quoting none --id-column null",
            [["a"]],
            {"quoting": "none", "id_column": "null"},
        ),
        (
            "embed a -o i --dim 8 --chunk-size paragraph",
            [["a"]],
            {"dimensions": 8, "chunk_size": "paragraph"},
        ),
        ("embed -o i --id-prefix=-x -- --help -o", [["--help", "-o"]], {"id_prefix": "-x"}),
        (
            "export m -o b --query-prefix '' --document-prefix '- a'",
            ["m"],
            {"query_prefix": "", "document_prefix": "- a"},
        ),
        (
            "export m -o b --calibration a --calibration b c",
            ["m"],
            {"calibration": list(map(Path, "abc"))},
        ),
        ("search i '-5 degrees' -k3", [Path("i"), "-5 degrees"], {"k": 3}),
        ("search i \udcff", [Path("i"), "\udcff"], {}),
        (
            "eval retrieval s --sweep-chunk-size sentence 64 --sweep-window",
            ["s"],
            {"sweep_chunk_size": ["sentence", 64], "sweep_window": []},
        ),
        ("search i export -k 1 -k 2", [Path("i"), "export"], {"k": 2}),
        ("delete i --source a --source b name", [Path("i"), ["name"]], {"source": ["a", "b"]}),
        ("serve --max-restarts 0", [None], {"max_restarts": 0, "queries_only": None}),
    ],
)
def test_parse_command_binds_values(command_line, positionals, options):
    command = parse_command(shlex.split(command_line))
    assert list(command.args) == positionals
    assert {name: command.keywords[name] for name in options} == options


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("", "a command is required"),
        ("eval", "a command is required"),
        ("exprot", "exprot"),
        ("export", "--output"),
        ("embed -o index", "PATH"),
        ("embed a -o", "--output requires a value"),
        ("embed a -o i --no-prune", "--no-prune"),
        ("embed a -o i --prune=false", "--prune takes no value"),
        ("embed a -o i --dtype INT8", "INT8"),
        ("embed a -o i --d 8", "--d is ambiguous"),
        ("embed a -o i --model m --server s", "--server"),
        ("bench --empty-rate", "--empty-rate"),
        ("bench --workloads", "--workloads requires a value"),
        ("bench --seconds inf", "not a finite number above 0"),
        ("bench --server s --triton", "--triton"),
        ("search i q -k 1.5", "1.5"),
        ("search i q -k 0", "-k"),
        ("search i --unknown", "--unknown"),
        ("search i q extra", "unrecognized arguments: extra"),
    ],
)
def test_usage_error_exits_with_status_2(command_line, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(shlex.split(command_line))
    output = capsys.readouterr()
    assert (exit_info.value.code, output.out) == (2, "")
    assert message in output.err


@pytest.mark.parametrize("arguments", [["{}"], ["embed", "--{}"], ["search", "i", "q", "-k", "{}"]])
def test_usage_error_contains_no_control_characters(arguments, capsys):
    with pytest.raises(SystemExit):
        main([argument.format("a\x1b[2J\u202e") for argument in arguments])
    assert not set(capsys.readouterr().err) & set("\x1b\u202e")


def test_version_flag_prints_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"{__version__}\n"


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_completion_script_lists_commands_and_flags(shell, capsys):
    assert main(["completion", shell]) == 0
    script = capsys.readouterr().out
    assert "gpu-suite" in script and "sweep-window" in script


def test_bash_completes_flag(capsys):
    assert main(["completion", "bash"]) == 0
    script = (
        capsys.readouterr().out
        + """
COMP_LINE='latechunk embed --pru'; COMP_POINT=${#COMP_LINE}; COMP_WORDS=($COMP_LINE); COMP_CWORD=2
_latechunk latechunk --pru embed; echo "${COMPREPLY[@]}"
"""
    )
    assert subprocess.check_output(["bash"], input=script, text=True).split() == ["--prune"]


def test_stand_in_applies_vocabulary_size(tmp_path):
    assert main(["stand-in", "-o", str(tmp_path), "--shape=bert-tiny", "--vocabulary=4096"]) == 0
    assert json.loads((tmp_path / "config.json").read_text())["vocab_size"] == 4096
