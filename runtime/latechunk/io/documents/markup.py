"""Render HTML as plain text. A DOCX file is converted to HTML first."""

import io
import re
import zipfile
from collections.abc import Iterator

import mammoth
import webencodings
from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from latechunk.errors import LatechunkError
from latechunk.io.decoding import Decoder

_HIDDEN_SELECTOR = (
    "script, style, template, noscript, noframes, iframe, svg, datalist, rp, "
    '[hidden]:not([hidden="until-found"]), [style*="display:none" i], [style*="display: none" i]'
)
_NOTE_LINK_SELECTOR = 'a[href^="#footnote-ref-"], a[href^="#endnote-ref-"]'  # mammoth adds them

_BLOCK_TAGS = (
    "address article aside blockquote body caption center dd details dialog div dl dt fieldset "
    "figcaption figure footer form h1 h2 h3 h4 h5 h6 header hr legend li main menu nav ol p pre "
    "section summary table title tr ul"
)
_PARAGRAPH, _LINE, _CELL, _SPACE = "\n\n", "\n", " | ", " "
_SEPARATORS = (
    dict.fromkeys(_BLOCK_TAGS.split(), _PARAGRAPH)
    | dict.fromkeys(("td", "th"), _CELL)
    | dict.fromkeys(("button", "option", "textarea"), _SPACE)
)
_PRECEDENCE = ["", _SPACE, _LINE, _CELL, _PARAGRAPH]
_WHITE_SPACE = re.compile(r"[ \t\n\r\f]+")

_MAX_XML_BYTES = 2**26

_DECLARATION_BYTES = 16_384
_CHARSET_PARAMETER = re.compile(r"(?i)charset\s*=\s*[\"']?([\w.:-]+)")


def read_html(content: bytes, default_encoding: str) -> str:
    """Return the visible text of `content`, with a blank line between blocks."""
    declared = _find_declared_encoding(content)
    decoder = Decoder(io.BufferedReader(io.BytesIO(content)), declared or default_encoding)
    html = decoder.read()
    if encoding_error := decoder.find_encoding_error(html):
        note = f" Its <meta> element declares {declared}, which overrides --encoding."
        raise LatechunkError(
            f"line {encoding_error[0] + 1} {encoding_error[1]}{note * bool(declared)}"
        )
    return _render_text(html, _HIDDEN_SELECTOR)


def read_docx(content: bytes) -> str:
    """Return the body of `content` with its tracked changes accepted, followed by its notes."""
    parts = zipfile.ZipFile(io.BytesIO(content)).infolist()
    if sum(part.file_size for part in parts if part.filename.endswith(".xml")) > _MAX_XML_BYTES:
        raise LatechunkError(f"its decompressed XML exceeds the limit of {_MAX_XML_BYTES:,} bytes")
    converted = mammoth.convert_to_html(
        io.BytesIO(content),
        convert_image=lambda _: [],
        include_embedded_style_map=False,
        external_file_access=False,
    )
    return _render_text(converted.value, _NOTE_LINK_SELECTOR)


def _find_declared_encoding(content: bytes) -> str | None:
    for element in LexborHTMLParser(content[:_DECLARATION_BYTES].decode("latin-1")).css("meta"):
        label = element.attrs.sget("charset")
        if element.attrs.sget("http-equiv").lower() == "content-type":
            match = _CHARSET_PARAMETER.search(element.attrs.sget("content"))
            label = match[1] if match else label
        if encoding := webencodings.lookup(label):
            # UTF-16 could not have been parsed here. The HTML standard then prescribes UTF-8.
            return "utf-8" if encoding.name.startswith("utf-16") else str(encoding.name)
    return None


def _render_text(html: str, excluded_selector: str) -> str:
    try:
        parser = LexborHTMLParser(html)
    except SelectolaxError as error:  # every text has a parse tree, so an allocation failed
        raise MemoryError from error
    excluded = {
        node.mem_id for node in parser.css(excluded_selector) if node.tag not in ("html", "body")
    }
    for paragraph in parser.css("td > p:only-child, th > p:only-child"):
        if paragraph.mem_id not in excluded:
            paragraph.unwrap()  # so that a table row stays on one line
    parts: list[str] = []
    pending = ""
    for text, is_separator in _iter_fragments(parser.root, excluded):
        if is_separator:
            pending = (
                _PARAGRAPH
                if pending == text == _LINE
                else max(pending, text, key=_PRECEDENCE.index)
            )
        elif text:
            parts += [pending, text]
            pending = ""
    return "".join(parts[1:])


def _iter_fragments(root: LexborNode | None, excluded: set[int]) -> Iterator[tuple[str, bool]]:
    """Yield each text or separator, and whether it is a separator. Nesting uses no recursion."""
    stack: list[tuple[LexborNode | str | None, bool]] = [(root, False)]
    while stack:
        node, is_preformatted = stack.pop()
        if isinstance(node, str):
            yield node, True
        elif node is None or node.mem_id in excluded:
            continue
        elif node.is_text_node and is_preformatted:
            yield node.text_content or "", False
        elif node.is_text_node:
            text = _WHITE_SPACE.sub(_SPACE, node.text_content or "")
            yield _SPACE * text.startswith(_SPACE), True
            yield text.strip(_SPACE), False
            yield _SPACE * text.endswith(_SPACE), True
        elif node.tag == "br":
            yield _LINE, True
        elif node.is_element_node:
            separator = _SEPARATORS.get(node.tag or "", "")
            children: list[LexborNode | str] = [separator, *node.iter(include_text=True), separator]
            stack += [(child, is_preformatted or node.tag == "pre") for child in reversed(children)]
