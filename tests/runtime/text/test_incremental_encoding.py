"""Tokenizing in segments must equal one `encode` call, for each supported kind of tokenizer."""

from functools import cache

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors

from latechunk.text.incremental_encoding import SEGMENT_CHARACTERS, IncrementalEncoder
from latechunk.text.tokenizer import TextFormat, Tokenizer
from latechunk_export.checkpoint import Checkpoint
from support import TEXTS

FRAGMENTS = [
    *"aAsé1 \n\r\t.'\0中。😀ﬁİ\xa0\u0301\u0323\u1112\u1161\u11ab\u200d▁",
    *(" the", "'ll", "<|chunk_sep|>", "<think>", "[SEP]", "|||IP_ADDRESS|||", "It is 4. " * 4),
]
# Long runs reach from before a split point to beyond the end of its segment.
RUNS = st.builds(str.__mul__, st.sampled_from(FRAGMENTS), st.sampled_from([1, 1, 1, 2, 7, 70]))
LONG_TEXT = st.lists(RUNS, min_size=30, max_size=90).map("".join)

# Letter case splits words, and digits are grouped from the left.
CASED_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}\p{M}]*[\p{Ll}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}\p{M}]+[\p{Ll}\p{Lo}\p{M}]*"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLITTABLE = ["tiny", "real", "bert-tiny", "xlm-roberta-tiny", "cased", "prefix-space", "metaspace"]


@pytest.fixture(scope="module")
def load_backend(models):
    @cache
    def load(name):
        is_stand_in = name == "real" or name.endswith("tiny")
        checkpoint = Checkpoint(models.get_checkpoint(name if is_stand_in else "modernbert-tiny"))
        backend = tokenizers.Tokenizer.from_str(checkpoint.read_text("tokenizer.json"))
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        if name == "cased":
            split = pre_tokenizers.Split(Regex(CASED_PATTERN), "isolated")
            backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        elif name == "prefix-space":
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
            backend.post_processor = processors.ByteLevel(trim_offsets=True)
        elif name == "metaspace":
            collapse = normalizers.Replace(Regex(" {2,}"), " ")
            backend.normalizer = normalizers.Sequence([normalizers.NFKC(), collapse])
            backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), to_bytes])
        elif name == "lstrip":
            backend.add_tokens([AddedToken("<think>", lstrip=True, normalized=False), "  "])
        return backend

    return load


def assert_equals_single_call(backend, encoder, text):
    segments = list(encoder.iter_segments(text))
    expected = backend.encode(text, add_special_tokens=False)
    assert [i for segment in segments for i in segment.ids.tolist()] == expected.ids
    assert [tuple(o) for segment in segments for o in segment.offsets.tolist()] == expected.offsets
    return len(segments)


@pytest.mark.parametrize("name", SPLITTABLE)
def test_segments_equal_single_encode_call(load_backend, name):
    backend, segment_counts = load_backend(name), []

    @settings(max_examples=40)
    @given(LONG_TEXT, st.integers(16, 200))
    def check_text(text, segment_length):
        encoder = IncrementalEncoder(backend, segment_length)
        segment_counts.append(assert_equals_single_call(backend, encoder, text))

    check_text()
    assert np.median(segment_counts) > 2


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("tiny", "\n" + " " * 900 + "\n"),
        ("tiny", "<|chunk_sep|>" * 9),
        ("real", "a" + "\u0301" * 300 + "\u0323"),
        ("cased", "中" + "A" * 300 + "a"),
        ("cased", "1234567" * 40),
        ("bert-tiny", "th" + "\0" * 300 + "e"),
        ("lstrip", " " * 300 + "<think>"),
    ],
    ids=lambda value: ascii(value[:9]),
)
def test_segments_equal_single_encode_call_with_distant_lookahead(load_backend, name, ending):
    backend, text = load_backend(name), "It is 4. " * 12 + ending + " End."
    for segment_length in range(100, len(text), 7):
        assert_equals_single_call(backend, IncrementalEncoder(backend, segment_length), text)


@pytest.mark.parametrize("name", ["tiny", "real", "bert-tiny"])
def test_document_spans_do_not_depend_on_segment_length(load_backend, name):
    separator = "<|chunk_sep|>" if name == "tiny" else None
    text_format = TextFormat("passage: ", "", separator=separator, special_tokens=True)
    tokenizer = Tokenizer(load_backend(name).to_str(), text_format)

    @settings(max_examples=30)
    @given(st.lists(st.lists(RUNS, max_size=20).map("".join), max_size=8), st.integers(16, 200))
    def check_chunks(chunks, segment_length):
        documents = []
        for length in (segment_length, 2**30):
            tokenizer._encoder._segment_length = length
            documents.append(vars(tokenizer.encode_document(chunks, target_chunks=range(0))))
        np.testing.assert_equal(*documents)

    check_chunks()


@pytest.mark.parametrize("separator", [" ", ""])
def test_backend_receives_bounded_segments(load_backend, monkeypatch, separator):
    lengths, encode = [], IncrementalEncoder._encode
    monkeypatch.setattr(
        IncrementalEncoder,
        "_encode",
        lambda self, text: lengths.append(len(text)) or encode(self, text),
    )
    sample = separator.join(TEXTS["english"].split())
    text = sample * (3 * SEGMENT_CHARACTERS // len(sample) + 1)
    Tokenizer(load_backend("tiny").to_str(), TextFormat("", "")).encode_document([text])
    assert max(lengths) == SEGMENT_CHARACTERS
    assert sum(lengths) < 1.05 * len(text)
