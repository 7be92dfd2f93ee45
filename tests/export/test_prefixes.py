import json
import shutil

import pytest

from latechunk import LatechunkError
from latechunk.bundle.loader import Bundle
from latechunk.bundle.manifest import Manifest
from latechunk_cli import main
from latechunk_export import export
from latechunk_export.checkpoint import Checkpoint
from latechunk_export.models.registry import detect_architecture

PROMPTS_FILE = "config_sentence_transformers.json"
E5_PREFIXES = ("passage: ", "query: ")


@pytest.fixture
def directory(models, tmp_path):
    """A checkpoint that declares no prefixes."""
    return shutil.copytree(models.get_checkpoint("bert-tiny"), tmp_path / "checkpoint")


def update_json(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def get_prefixes(model, **options):
    text_format = detect_architecture(Checkpoint(model, **options)).text_format
    return text_format.document_prefix, text_format.query_prefix


@pytest.mark.parametrize(
    ("prompts", "default_name", "expected"),
    [
        ({"query": "q ", "passage": "d "}, None, ("d ", "q ")),
        ({"search_query": "q ", "search_document": "d ", "clustering": "c "}, None, ("d ", "q ")),
        ({"query": "q ", "document": "", "corpus": "d "}, None, ("d ", "q ")),
        ({"Retrieval-query": "q ", "retrieval.passage": "d "}, None, ("d ", "q ")),
        ({"query": "q ", "document": "", "sts": "s "}, None, ("", "q ")),
        ({"query": "q "}, "query", ("", "q ")),
        ({"retrieval": "r ", "sts": "s "}, "retrieval", ("r ", "r ")),
        ({"query": "", "document": "", "retrieval": "r "}, "retrieval", ("r ", "r ")),
        ({"query": "", "document": None}, None, ("", "")),
    ],
)
def test_prefixes_come_from_prompts(directory, prompts, default_name, expected):
    update_json(directory / PROMPTS_FILE, prompts=prompts, default_prompt_name=default_name)
    assert get_prefixes(directory) == expected


@pytest.mark.parametrize(
    "prompts",
    [{"s2p": "x "}, {"query": "q ", "text": "x "}, {"query": "", "document": "", "s2p": "x "}],
)
def test_prompt_of_unknown_role_requires_options(directory, prompts):
    update_json(directory / PROMPTS_FILE, prompts=prompts)
    with pytest.raises(LatechunkError, match=r"'x '.* is unknown: pass --document-prefix"):
        get_prefixes(directory)
    assert get_prefixes(directory, document_prefix="", query_prefix="x ") == ("", "x ")


@pytest.mark.parametrize(
    ("config", "message"),
    [({"prompts": ["q"]}, "must map names"), ({"default_prompt_name": "q"}, "not one of its")],
)
def test_invalid_prompts_are_rejected(directory, config, message):
    update_json(directory / PROMPTS_FILE, **config)
    with pytest.raises(LatechunkError, match=message):
        get_prefixes(directory)


@pytest.mark.parametrize("shape", ["bert-tiny", "modernbert-tiny"])
@pytest.mark.parametrize(
    "path", ["e5-small-trials/model", "intfloat/e5-small-v2", "nomic-ai/modernbert-embed-base"]
)
def test_path_has_no_effect_on_prefixes(models, tmp_path, monkeypatch, shape, path):
    directory = shutil.copytree(models.get_checkpoint(shape), tmp_path / path)
    (directory / PROMPTS_FILE).unlink(missing_ok=True)
    update_json(directory / "config.json", _name_or_path=str(directory))
    monkeypatch.chdir(tmp_path)
    assert get_prefixes(path) == ("", "")


@pytest.mark.parametrize(
    ("model_id", "expected"),
    [
        ("intfloat/multilingual-e5-large", E5_PREFIXES),
        ("intfloat/E5-small-v2", E5_PREFIXES),
        ("nvidia/Nemotron-3-Embed-8B-BF16", E5_PREFIXES),
        ("nomic-ai/modernbert-embed-base", ("search_document: ", "search_query: ")),
        ("intfloat/multilingual-e5-large-instruct", ("", "")),
        ("e5-small-trials/model", ("", "")),
    ],
)
def test_prefixes_come_from_model_id(directory, monkeypatch, model_id, expected):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: directory)
    assert get_prefixes(model_id) == expected
    update_json(directory / "config.json", _name_or_path=model_id)
    assert get_prefixes(directory) == expected


def test_export_reports_prefixes_and_options_match_prompts(directory, tmp_path, capsys):
    def export_bundle(name, *options):
        arguments = [str(directory), "-o", str(tmp_path / name), "--precision", "float", *options]
        assert main(["export", *arguments]) == 0
        return Manifest.read(tmp_path / name).fingerprint, capsys.readouterr()

    plain, output = export_bundle("plain")
    assert "Prefixes: document '', query ''" in output.out
    assert "declares no prefixes" in output.err
    assert "--document-prefix and --query-prefix" in output.err

    overridden, output = export_bundle("options", "--document-prefix=d: ", "--query-prefix=q: ")
    assert "Prefixes: document 'd: ', query 'q: '" in output.out
    assert "declares no prefixes" not in output.err

    update_json(directory / PROMPTS_FILE, prompts={"corpus": "d: ", "search_query": "q: "})
    assert export_bundle("prompts")[0] == overridden != plain
    assert export_bundle("empty", "--document-prefix=", "--query-prefix=")[0] == plain

    assert main(["verify", str(tmp_path / "empty")]) == 0
    assert main(["verify", str(tmp_path / "plain")]) == 1
    assert "declares document 'd: ', query 'q: '" in capsys.readouterr().err


@pytest.mark.parametrize("shape", ["bert-tiny", "qwen3-tiny"])
def test_do_lower_case_changes_tokens_and_fingerprint(models, tmp_path, shape):
    directory = shutil.copytree(models.get_checkpoint(shape), tmp_path / "checkpoint")
    update_json(directory / "sentence_bert_config.json", do_lower_case=True)
    manifest = export(directory, tmp_path / "bundle", precision="float", progress=False)
    cased = Bundle(models.get_bundle(shape, "float"))
    token_ids = Bundle(tmp_path / "bundle").load_tokenizer().encode_query("The RENT").ids.tolist()
    assert token_ids == cased.load_tokenizer().encode_query("the rent").ids.tolist()
    assert token_ids != cased.load_tokenizer().encode_query("The RENT").ids.tolist()
    assert manifest.fingerprint != cased.manifest.fingerprint
