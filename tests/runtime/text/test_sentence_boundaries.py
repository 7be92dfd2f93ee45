import re
import textwrap

import pytest

from latechunk.text.chunking import (
    MAX_SENTENCE_CHARACTERS,
    split_by_token_count,
    split_paragraphs,
    split_sentences,
)
from support import ROOT

# "¦" marks each expected boundary.
PROSE = {
    "initialism": "The U.K. Treasury set the rate.¦ It was raised in the U.S.¦ The banks agreed.",
    "company": 'Quay Foods, Inc. ("Buyer") pays Oak Co. Ltd. on Feb. 9, 2022.¦ Nobody objects.',
    "latin": "Pick a queue, e.g. RabbitMQ, or a log, i.e. Kafka.¦ Both work (Berg et al. 2020).",
    "titles": "Ms. Ito and Gov. Hale met Prof. J. R. Adams in St. Paul.¦ Dr. He stayed home.",
    "references": "See Fig. 3, Eq. (4) and Vol. 2, pp. 10-12.¦ Art. 5 allows approx. 20 units.",
    "legal": "Roe v. Acme, 12 F.3d 45 (2d Cir. 1994), applies.¦ The claim fails.",
    "statutes": "See Fed. R. Crim. P. 11 and 18 U.S.C. § 3553.¦ Es gilt gem. § 7 nicht.",
    "tags": "<p>The rent is due.</p>¦ <p>It is ~~waived. Paid~~ late.</p>",
    "footnotes": "Tides vary.[3]¦ Winds vary. [4, 5]¦ Rain varies.²¦ Snow settles.12¦ Ice melts.",
    "words": "Nobody told me.¦ Sarah said no.¦ Tom was ill.¦ Stir for 4 h.¦ Water is added.",
    "names": "It opens in May.¦ Ask Ken.¦ No.¦ Doctors ordered a CT.¦ Case No. CV-4 cites Art. IV.",
    "lowercase": "we met dr. lee at acme inc. last week.¦ she said no.¦ costs rose 2.5 times.",
    "uncapitalized": "Cells were counted.¦ mRNA was extracted.¦ 20 samples failed.",
    "dialogue": '"Stop!" she said.¦ "It is late.¦ Go home."¦ He left.',
    "url": "Fetch https://example.org/find?Q=a.B&c=1 or call os.Path.Join first.¦ Then retry.",
    "image": "Look at ![Yield. By year](img/a.png) and [Why? A guide](b.md).¦ Then decide.",
    "code": "Use `a ? B : C` or `x. Y` here.¦ `make` builds it.",
    "emphasis": "**Back up first.**¦ Read *Stop. Look. Listen* twice.¦ _Really._¦ Done.",
    "labels": "Step 1. Open the lid.¦ 2. Look inside.",
    "german": "Am 3. Oktober kam z. B. Dr. Weiß mit der 2. Auflage.¦ Es waren 12.¦"
    " Die Abb. 4 fehlt.",
    "french": "M. Petit a dit : « Je pars. »¦ Mme. Roux est dans la salle.",
    "spanish": "La Sra. Vega vive en la Av. Colón.¦ ¿Dónde está el Sr. Ruiz?",
    "russian": "А. С. Попов жил на ул. Мира в 1990 г.¦ Он уехал.",
    "greek": "Πού είναι το πλοίο;¦ Έφυγε νωρίς.",
    "hindi": "डॉ. वर्मा कल आएँगे।¦ आप भी आइए।",
    "japanese": "「行こう。」と彼は言った。¦雨が降った。",
}
LAYOUTS = {
    "lettered list": "a. Drain the tank.\n¦b) Rinse it\n¦(c) dry it; and\n¦XI. Refill it.\n",
    "numbered list": "Steps to follow for the pump\n¦1. Stop it.¦ Wait.\n¦2.1. Open it\n",
    "wrapped items": "* Check the seal on the\n  Intake valve\n¦* Log the\n  result.\n",
    "hyphenation": "The valve needs main-\ntenance twice a year.\n",
    "inline number": "It covers (i) the roof and the walls, or\n(ii) the drains, as of\n2020.",
    "setext": "Care. And repair\n================\n¦oil it.¦ Wipe it.\n\n¦Parts\n---\n\n¦None.",
    "overline": "Go.\n\n¦=====\nTitle\n=====\n\n¦Misc\n~~~~\n\n¦One.¦ Two.\n\n* * *\n\n¦Three.",
    "title": "Notes from the annual meeting\n¦The budget passed.",
    "address": "Quay Foods\n¦9 Mill Road\n¦Gullhaven\n",
    "header": "From: Ann Lee, Accounts Payable\n¦Subject: Rent for March.\n¦Date: 2 May\n",
    "log": "2024-05-01 10:00 pump started.\n¦2024-05-01 10:05 pressure is low\n¦2024-05-01 ok\n",
    "reply": "Ann wrote:\n¦> Is the\n> Pump on?\n>\n¦> > It was.\n¦Yes.",
    "table": "Part | Note\n--- | ---\n¦seal | worn. Replace\n¦pin | fine\n",
    "wrapped chinese": "灯塔建在海边的岩石上已经有一百\n多年的历史了。¦"
    "每天晚上它都为过\n往的船只指路。",
}


def split_expected(marked_text):
    return marked_text.replace("¦", ""), marked_text.split("¦")


def extract_words(chunks):
    return [chunk.replace(">", " ").split() for chunk in chunks]


@pytest.mark.parametrize("name", PROSE)
def test_sentences_end_only_at_marked_boundaries(name):
    text, expected = split_expected(PROSE[name])
    assert split_sentences(text) == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_sentences_follow_line_structure(name, newline):
    text, expected = split_expected(LAYOUTS[name].replace("\n", newline))
    assert split_sentences(text) == expected


@pytest.mark.parametrize("prefix", ["", "      ", "> ", ">> "])
@pytest.mark.parametrize("name", ["initialism", "company", "titles", "legal", "german", "russian"])
def test_sentences_do_not_depend_on_wrap_width(name, prefix):
    text, expected = split_expected("¦ ".join([PROSE[name]] * 3))
    for width in range(36, 100):
        wrapped = textwrap.indent(textwrap.fill(text, width), prefix)
        assert extract_words(split_sentences(wrapped)) == extract_words(expected), wrapped


def test_license_has_no_boundary_at_line_wrap():
    text = (ROOT / "LICENSE").read_text().partition("1. Definitions.")[2]
    chunks = split_sentences(text.partition("END OF TERMS")[0].strip())
    assert len(chunks) > 35
    assert [chunk for chunk in chunks if not re.search(r'(\."?|:|; and)\s*\Z', chunk)] == []


def test_sized_chunks_prefer_sentence_boundaries():
    text, _ = split_expected("¦ ".join(PROSE[name] for name in ("titles", "references", "image")))
    text = textwrap.fill(text, 40, break_long_words=False)
    expected = split_sentences(text)
    for size in range(max(map(len, expected)), len(text)):
        chunks = split_by_token_count(text, size, len)
        assert max(map(len, chunks)) <= size
        assert all(any(sentence in chunk for chunk in chunks) for sentence in expected), size


@pytest.mark.parametrize("split_text", [split_sentences, split_paragraphs])
def test_long_thai_text_is_split_at_spaces(split_text):
    chunks = split_text("น้ำขึ้นตอนเที่ยงคืนและเรือออกจากท่า " * 150)
    assert len(chunks) > 1
    assert all(chunk.startswith(" ") for chunk in chunks[1:])


def test_long_code_block_is_split_between_lines():
    chunks = split_sentences("```\n" + "total = price. Amount\n" * 200 + "```\n")
    assert all(chunk.endswith("\n") and len(chunk) <= MAX_SENTENCE_CHARACTERS for chunk in chunks)
