"""Detect the file formats that would be indexed as garbage if they were read as text."""

import re

from latechunk.errors import LatechunkError

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
DOCUMENT_SUFFIXES = {"html": (".html", ".htm"), "pdf": (".pdf",), "docx": (".docx",)}
"""By the name of a format whose text is extracted."""
SIGNATURE_BYTES = 512

_MARKUP_SUFFIXES = {
    "an HTML": ".html .htm .xhtml",
    "a web archive": ".mhtml .mht",
    "an RTF": ".rtf",
    "a Jupyter notebook": ".ipynb",
}
_BINARY_SUFFIXES = {
    "a PDF": ".pdf",
    "a Word": ".doc .docx",
    "an Excel": ".xls .xlsx .xlsm",
    "a PowerPoint": ".ppt .pptx",
    "an OpenDocument": ".odt .ods .odp",
    "an EPUB": ".epub",
    "an archive": ".zip .tar .tgz .7z .rar",
    "an image": ".png .jpg .jpeg .gif .webp .tif .tiff",
}
_BINARY_SIGNATURES = {
    "a PDF": b"%PDF-",
    "a ZIP or Office": b"PK\x03\x04",
    "an Office": b"\xd0\xcf\x11\xe0",
}
_DOCUMENT_LABELS = {"html": "an HTML", "pdf": "a PDF", "docx": "a ZIP or Office"}
_HTML_SIGNATURE = re.compile(
    rb"(?i)(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<(!doctype html|html|head)\b"
)


def reject_unsupported_format(
    name: str, suffix: str, signature: bytes, allow_markup: bool, document_format: str | None = None
) -> None:
    """Raise if the `suffix` or `signature` (first bytes) of the file `name` has no reader.

    With `allow_markup`, the user has specified the format, so only a binary signature counts.
    That of `document_format`, a key of `DOCUMENT_SUFFIXES`, does not.
    """
    formats = [label for label, magic in _BINARY_SIGNATURES.items() if signature.startswith(magic)]
    if document_format:
        formats = [label for label in formats if label != _DOCUMENT_LABELS[document_format]]
    elif not allow_markup:
        suffixes = _MARKUP_SUFFIXES | _BINARY_SUFFIXES
        formats[:0] = [label for label, group in suffixes.items() if suffix in group.split()]
        if suffix not in TEXT_SUFFIXES and _HTML_SIGNATURE.match(signature):
            formats.append("an HTML")
    if formats:
        alternative = ", or embed its markup with --format text" * (formats[0] in _MARKUP_SUFFIXES)
        for format_name in ("html", "pdf"):
            if formats[0] == _DOCUMENT_LABELS[format_name]:
                raise LatechunkError(
                    f"{name} is {formats[0]} file: read it with --format {format_name}{alternative}"
                )
        raise LatechunkError(
            f"{name} is {formats[0]} file, which is not supported: convert it to text, Markdown "
            f"or CSV{alternative}"
        )
