"""Tell a multi-line quoted CSV field from rows that lie between two stray quote marks.

Both are valid RFC 4180, and prose often holds the delimiter, so the field count cannot decide.
But prose has a space after its punctuation, and a row of a table has none after its delimiters.
"""

import re
from collections.abc import Callable, Sequence

from latechunk.corpus.readers.csv_lines import split_leniently

AMBIGUOUS_QUOTING_ERROR = (
    "may be one row with a quoted field, or several rows with quote marks in their text: give "
    "--quoting standard for one row, or --quoting none for several"
)

_NUMBER_WITH_COMMAS = r"(?<=[\s($£€])\d++(?:,\d++)+"
_BRACKETED_TEXT = r"[(\[][^()\[\]]*+[)\]]"


def is_sequence_of_rows(
    lines: Sequence[str], delimiter: str, has_valid_length: Callable[[list[str]], bool]
) -> bool:
    """Return whether the `lines` of one multi-line record could each be a row instead.

    The first line must be a row, and so must most of the others: a malformed row among them must
    not hide the rest. `has_valid_length` says whether a list of fields fits the header.
    """
    escaped = re.escape(delimiter)
    punctuation = re.compile(rf"{escaped}(?= )|{_NUMBER_WITH_COMMAS}|{_BRACKETED_TEXT}")
    # No CSV writer pads a quoted field, so in such a file a space is no sign of prose.
    is_padded = re.search(rf'{escaped} +"(?!")', lines[0]) or re.search(
        rf'(?<!")"{escaped} ', lines[-1]
    )

    def is_row(line: str) -> bool:
        if delimiter not in line:
            return False
        variants = [punctuation.sub("_", line), *[line] * bool(is_padded)]
        rows = (split_leniently(variant, delimiter) for variant in variants)
        # "Dear Jo," is not a row with an empty second field.
        return any(has_valid_length(row) and any(map(str.strip, row[1:])) for row in rows)

    if len(lines) < 2 or not is_row(lines[0]):
        return False
    flags = [is_row(line) for line in lines[1:] if not line.isspace()]
    # Several words before `,"` are prose that ends in a comma, unless both are ditto marks.
    ends_in_bare_quote = [lines[i].rstrip().endswith(f'{delimiter}"') for i in (0, -1)]
    if ends_in_bare_quote == [False, True] and " " in lines[-1].strip():
        flags[-1] = False
    return 2 * sum(flags) + flags[-1] > len(flags)  # the last line breaks a tie
