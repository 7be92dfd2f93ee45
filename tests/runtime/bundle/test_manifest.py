"""Damaged and edited manifests."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzing import corrupt_bytes, limit_resources
from latechunk import LatechunkError
from latechunk.bundle.loader import Bundle
from latechunk.bundle.manifest import Manifest

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.text(max_size=2), values),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def content(models):
    return (models.get_bundle("modernbert-tiny", "int8") / "manifest.json").read_bytes()


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("manifest")


def iter_slots(container):
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        yield container, key
        if isinstance(value, dict | list):
            yield from iter_slots(value)


def assert_rejected_or_usable(directory, content):
    (directory / "manifest.json").write_bytes(content)
    with limit_resources():
        try:
            manifest = Manifest.read(directory)
            params = manifest.create_model_info("cpu").resolve_params("queries")
        except LatechunkError:
            return
        assert 0 < params.window <= manifest.max_window
        assert params.dimensions > 0
        assert float(manifest.cost_model.estimate_ops(params.window)) > 0
        assert isinstance(manifest.text_format.query_prefix + manifest.fingerprint, str)
        if manifest.checksums:
            with pytest.raises(LatechunkError, match="is missing the file"):
                Bundle(directory).verify_checksums()


@settings(max_examples=300)
@given(st.data())
def test_manifest_with_any_value_is_rejected_or_usable(content, directory, data):
    fields = json.loads(content)
    slots = list(iter_slots(fields))
    container, key = slots[data.draw(st.integers(0, len(slots) - 1))]
    container[key] = data.draw(JSON_VALUES)
    assert_rejected_or_usable(directory, json.dumps(fields).encode())


@given(st.data())
def test_corrupt_manifest_is_rejected_or_usable(content, directory, data):
    assert_rejected_or_usable(directory, data.draw(corrupt_bytes(content)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": "128"}, "manifest.window='128' must be int"),
        ({"head": "relu"}, "manifest.head='relu' must be"),
        ({"dimensions": []}, "dimensions=0 must be a positive"),
        ({"checksums": {"../outside": "0"}}, "must be a path inside the bundle"),
        ({"checksums": {"/outside": "0"}}, "must be a path inside the bundle"),
        ({"source": "a" * 2**20}, "exceeds the limit of 1,048,576"),
        (b"[" * 500_000, "RecursionError|JSONDecodeError"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_manifest_error_names_the_cause(content, directory, change, message):
    edited = (
        change if isinstance(change, bytes) else json.dumps(json.loads(content) | change).encode()
    )
    (directory / "manifest.json").write_bytes(edited)
    with pytest.raises(LatechunkError, match=message):
        Manifest.read(directory)
