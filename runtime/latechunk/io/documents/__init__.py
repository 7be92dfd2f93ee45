"""Extract the text of HTML, PDF and DOCX files. The parsers need the extra `documents`."""
