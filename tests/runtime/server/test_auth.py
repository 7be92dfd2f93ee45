import json

import pytest

from latechunk import LatechunkError
from latechunk.server import auth
from latechunk.server.auth import ApiKey, KeyStore

CONTENT = json.dumps({"a": {"keys": ["key-1", "key-2"], "tokens_per_minute": 100}}, indent=1)
INVALID_CONTENTS = [
    "{}",
    "[]",
    "null",
    "key-9",
    "[" * 100_000,
    '{"key-9": "a"}',
    '{"a": {"keys": "key-9"}}',
    '{"a": {"keys": [""]}}',
    '{"a": {"keys": ["key-9 "]}}',
    '{"a": {"keys": [9]}}',
    '{"a\\nb": {"keys": ["key-9"]}}',
    '{"a": {"keys": ["key-9"], "tokens_per_minuet": 1}}',
    '{"a": {"keys": ["key-9"]}, "a": {"keys": []}}',
    '{"a": {"keys": ["key-9"]}, "b": {"keys": ["key-9"]}}',
    *(f'{{"a": {{"keys": ["key-9"], "tokens_per_minute": {n}}}}}' for n in (0, -1, "NaN", "true")),
]


@pytest.fixture
def keys_file(tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "_REFRESH_SECONDS", -1)
    (path := tmp_path / "keys.json").write_text(CONTENT)
    return path


def test_store_without_keys_accepts_everyone():
    assert KeyStore().authenticate(None) == "anonymous"


@pytest.mark.parametrize("api_key", ["clé", "a\nb", "a" * 5000], ids=["accent", "newline", "long"])
def test_key_that_grpc_cannot_carry_is_rejected(api_key):
    with pytest.raises(LatechunkError, match="printable ASCII"):
        KeyStore(api_key)


def test_variable_and_file_keys_both_authenticate(keys_file):
    store = KeyStore("key-0", keys_file)
    assert store.find_key("bearer key-2") == ApiKey("a", 100)
    assert store.find_key("Bearer key-0") == ApiKey("default")
    for authorization in None, "", "Bearer", "Bearer ", "key-1", "Basic key-1", "Bearer \ud800":
        assert store.authenticate(authorization) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_from_windows_editor_is_read(keys_file, encoding):
    keys_file.write_text(CONTENT, encoding, newline="\r\n")
    assert KeyStore(keys_file=keys_file).authenticate("Bearer key-1") == "a"


def test_new_key_is_valid_before_refresh_interval(keys_file, monkeypatch):
    monkeypatch.setattr(auth, "_REFRESH_SECONDS", 3600)
    store = KeyStore(keys_file=keys_file)
    keys_file.write_text(CONTENT.replace("key-2", "key-3"))
    assert [store.authenticate(f"Bearer key-{n}") for n in (3, 2)] == ["a", None]


def test_revoking_every_key_leaves_server_closed(keys_file):
    store = KeyStore(keys_file=keys_file)
    keys_file.write_text('{"a": {"keys": []}}')
    assert store.authenticate("Bearer key-1") is store.authenticate(None) is None


def test_truncated_invalid_or_missing_file_keeps_last_valid_keys(keys_file):
    store = KeyStore(keys_file=keys_file)
    for content in [*(CONTENT[:n] for n in range(len(CONTENT))), *INVALID_CONTENTS, None]:
        keys_file.unlink() if content is None else keys_file.write_text(content)
        assert store.find_key("Bearer key-2") == ApiKey("a", 100)
        assert store.authenticate("Bearer key-9") is store.authenticate(None) is None
        assert store.file_error
    restarted_store = KeyStore(keys_file=keys_file, last_valid_content=store.last_valid_content)
    assert restarted_store.authenticate("Bearer key-2") == "a"
    keys_file.write_text(CONTENT)
    assert store.authenticate("Bearer key-2") == "a"
    assert store.file_error is None


@pytest.mark.parametrize("content", ["", *INVALID_CONTENTS], ids=lambda content: content[:60])
def test_invalid_file_fails_startup_without_quoting_it(keys_file, content):
    keys_file.write_text(content)
    with pytest.raises(LatechunkError, match=r"keys\.json is invalid") as error:
        KeyStore("key-0", keys_file)
    assert "key-9" not in str(error.value).partition("is invalid")[2]
