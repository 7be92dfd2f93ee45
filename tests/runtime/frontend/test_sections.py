import pytest
from hypothesis import given
from hypothesis import strategies as st

from latechunk import Embedder
from latechunk.frontend.sections import split_document

pytestmark = pytest.mark.usefixtures("short_sections")


def assert_tiled_with_context(sections, document_text):
    position = 0
    for section in sections:
        before, target, after = map(
            "".join, (section.context_before, section.texts, section.context_after)
        )
        assert document_text[position - len(before) :].startswith(before + target + after)
        assert bool(section.context_before) == (section is not sections[0])
        assert bool(section.context_after) == (section is not sections[-1])
        position += len(target)
    assert position == len(document_text)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 600)), max_size=12))
def test_sections_contain_every_chunk_once(runs):
    chunks = [letter * length for letter, length in runs]
    sections = list(split_document(iter(chunks), window=16))
    assert [chunk for section in sections for chunk in section.texts] == chunks
    assert_tiled_with_context(sections, "".join(chunks))


@given(st.lists(st.sampled_from(["x" * 200, "word " * 30, "End. ", "\n\n", "。"]), max_size=30))
def test_sections_cover_raw_text(fragments):
    sections = list(split_document("".join(fragments), window=16))
    assert all(len(section.texts[0]) <= 32 * 16 for section in sections)
    assert_tiled_with_context(sections, "".join(fragments))


def test_section_boundary_avoids_code_block():
    code = "```\n" + "x = 1\n\n" * 30 + "```\n"
    sections = split_document("Some prose here. " * 22 + "\n" + code, window=16)
    assert [section.texts[0] for section in sections][1:] == [code]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("fence", "code_line"), [("```", "x = 1. Y\n"), ("~~~", "x = 1\n\n"), ("````", "```\nx\n")]
)
def test_code_block_stays_open_across_sections(models, fence, code_line, newline):
    code = f"{fence}py\n{code_line * 200}{fence}\n\n".replace("\n", newline)
    expected = [f" Sentence {index} ends here." for index in range(60)]
    text = code + "".join(expected)
    with Embedder(models.get_bundle("tiny", "float")) as model:
        [document] = model.embed_documents([text], window=16)
    chunks = [text[start:end] for start, end in document.spans]
    assert chunks[-60:] == expected
    assert all(chunk.endswith("\n") for chunk in chunks[:-60])
