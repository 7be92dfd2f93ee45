"""Read a PDF's text layer with PDFium."""

import math
from contextlib import closing
from statistics import mode

import pypdfium2

_SAMPLED_CHARACTERS = 64
_PAGE_SEPARATOR = "\n\n\f"  # a blank line, so that a page also ends a paragraph
# PDFium puts U+0002 in place of a hyphen and line break inside a word.
_REPLACEMENTS = str.maketrans({"\x02": None, "\0": None, "\r": None, "\f": " "})


def read_pdf(content: bytes) -> tuple[str, list[int]]:
    """Return the text of `content`, and the numbers of its pages with an image and no text."""
    texts, scanned_pages = [], []
    with pypdfium2.PdfDocument(content) as document:
        for page_number, page in enumerate(document, 1):
            with closing(page):
                texts.append(_read_page(page).translate(_REPLACEMENTS).strip())
                if not texts[-1] and any(page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])):
                    scanned_pages.append(page_number)
    return _PAGE_SEPARATOR.join(texts), scanned_pages


def _read_page(page: pypdfium2.PdfPage) -> str:
    """PDFium reorders the lines of text that is displayed sideways, so rotate it upright first."""
    text_page = page.get_textpage()
    count = text_page.count_chars()
    angles = [
        pypdfium2.raw.FPDFText_GetCharAngle(text_page, index)
        for index in range(0, count, 1 + count // _SAMPLED_CHARACTERS)
        if not pypdfium2.raw.FPDFText_IsGenerated(text_page, index)
    ]
    rotation = mode([-round(angle / (math.pi / 2)) % 4 * 90 for angle in angles] or [0])
    if rotation != page.get_rotation():
        page.set_rotation(rotation)
        text_page = page.get_textpage()
    return str(text_page.get_text_bounded())
