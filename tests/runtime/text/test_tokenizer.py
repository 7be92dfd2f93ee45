import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from latechunk import LatechunkError
from latechunk.bundle.loader import Bundle
from latechunk.text.tokenizer import TextFormat, Tokenizer
from latechunk_export.checkpoint import Checkpoint
from latechunk_export.models.registry import detect_architecture

FRAGMENTS = [
    *"ab1 \n.\0é中😀ヿ\u0301\u0323\u1112\u1161",
    " the",
    "<|chunk_sep|>",
    "[SEP]",
    "<think>",
]
CHUNKS = st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join), max_size=6)


def test_published_tokenizer_matches_golden_ids_and_spans(published_model_directory):
    tokenizer_json = gzip.decompress(
        (published_model_directory / "tokenizer.json.gz").read_bytes()
    ).decode()
    tokenizer = Tokenizer(
        tokenizer_json, detect_architecture(Checkpoint(published_model_directory)).text_format
    )
    goldens = json.loads((published_model_directory / "token-goldens.json").read_bytes())
    cases = [(case, tokenizer.encode_document(case["chunks"])) for case in goldens["documents"]]
    cases += [(case, tokenizer.encode_query(case["text"])) for case in goldens["queries"]]
    assert len(cases) == 24
    for case, tokens in cases:
        assert tokens.ids.tolist() == case["input_ids"], case["name"]
        assert tokens.spans.tolist() == case["spans"], case["name"]


@pytest.mark.parametrize("shape", ["tiny", "modernbert-tiny", "real"])
def test_encode_document_matches_reference_model(models, shape):
    checkpoint = Checkpoint(models.get_checkpoint(shape))
    tokenizer = Tokenizer(
        checkpoint.read_text("tokenizer.json"), detect_architecture(checkpoint).text_format
    )

    @given(CHUNKS)
    def check_chunks(chunks):
        actual, expected = (
            tokenizer.encode_document(chunks),
            models.get_reference_model(shape).encode_document(chunks),
        )
        assert actual.ids.tolist() == expected.ids.tolist()
        assert actual.spans.tolist() == expected.spans.tolist()

    check_chunks()


def test_encode_document_inserts_space_only_between_adjacent_chunks(models):
    tokenizer = Bundle(models.get_bundle("modernbert-tiny", "float")).load_tokenizer()
    joined = tokenizer.encode_document(["One.", "", "Two. ", "Three.", "\nFour."])
    assert (
        joined.ids.tolist() == tokenizer.encode_document(["One. Two. Three.\nFour."]).ids.tolist()
    )
    raw = tokenizer.encode_document(["一。", "二。"], from_raw_text=True)
    assert raw.ids.tolist() == tokenizer.encode_document(["一。二。"]).ids.tolist()


def test_tokenizer_ignores_stored_truncation(models):
    bundle = Bundle(models.get_bundle("modernbert-tiny", "float"))
    tokenizer_json = json.loads((bundle.directory / "tokenizer.json").read_bytes())
    tokenizer_json["truncation"] = {"max_length": 8, "strategy": "LongestFirst", "stride": 0}
    text = "the " * 100
    truncating_tokenizer = Tokenizer(json.dumps(tokenizer_json), bundle.manifest.text_format)
    np.testing.assert_array_equal(
        truncating_tokenizer.encode_query(text).ids, bundle.load_tokenizer().encode_query(text).ids
    )


def test_tokenizer_without_separator_is_rejected(models):
    tokenizer_json = Checkpoint(models.get_checkpoint("modernbert-tiny")).read_text(
        "tokenizer.json"
    )
    with pytest.raises(LatechunkError, match="does not define the model's token '<sep>'"):
        Tokenizer(tokenizer_json, TextFormat("", "", separator="<sep>"))
