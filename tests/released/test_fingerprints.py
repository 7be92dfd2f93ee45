"""Fingerprints computed by commit 94bc2a1. If one changes, existing indexes reject new bundles."""

import pytest

from latechunk.bundle.manifest import Manifest

FINGERPRINTS = {
    "tiny": "f2265840dcebe4e87890824f6436d942ae7816f9ad4968b69ff1d45dfe50eee4",
    "modernbert-tiny": "02a95f336b0f6e0cdbafd0da10ec105e3267dcc6c8e1a3554ffe7932f7433072",
    "qwen3-tiny": "5bd972d396df0b6c71795c7a92583b91f3d6e31a1435dd49bf3c8a8f6801958c",
    "nemotron-tiny": "b3cabeff134819aca42afe29c24e05ba03c144de5fa33157b896a6104801056d",
    "bert-tiny": "a1209cd7ad5a77b64583537db01dccc2d92f2f05dc6dfdf9c6e93ca5e9cd8936",
    "xlm-roberta-tiny": "936d6e75b30ce2b8688de769ade7b2b4865755ca91f3b90f372fcbf62d09c5e1",
    "jina-tiny": "ce811ed06305f28644bdfd7e54239c3a8282761e7729e6e44a6615893429b60e",
}


@pytest.mark.parametrize("shape", FINGERPRINTS)
def test_export_reproduces_released_fingerprint(models, shape):
    assert Manifest.read(models.get_bundle(shape, "float")).fingerprint == FINGERPRINTS[shape]
