"""Telling the titles and the header above a table from its first row of values.

A mistyped, censored or missing number must be reported, as it would be in any later row. If it
were passed over as a title, every other value would move up by one.
"""

import re
from collections.abc import Sequence

from vkrun.values.numbers import is_number

# What people and spreadsheets write in place of a number. A spreadsheet's errors are in its user's
# language. All but the one for "not available" end in a mark, as #DIV/0! and #¿NOMBRE? do.
MISSING = re.compile(
    r"#[¡¿]?[\w/]+[!?]|#(n/[abdv]|nv|i/t|н/д|yok|hiányzik|nedostupný|není_k_dispozici)"
    r"|n[./]?[ad]\.?|null|none|nil|missing|[-?.*/\N{EN DASH}\N{EM DASH}]{1,2}",
    re.IGNORECASE,
)
_WORD = re.compile(r"\b(?!(?:nan|inf|infinity|true|false)\b)[^\W\d_]{3,}", re.IGNORECASE)
_DECORATED_NUMBER = re.compile(
    r"""
      ([-+.,'"\N{MINUS SIGN}]* | [~≈±$€£¥] \s*) \d .* # 1.O, 5 mg, ~5, $5k
    | [\W_]+ \d [\W\d_e]*                             # (3), *0.5
    | [<>≤≥] [^>]*                                    # <0.01, <LOD
    | [^\W\d_]+ \.? \s+ \W? \d* [.,] \d+              # USD 5.00
    | (about|approx|around|ca|circa|above|below|over|under|(less|more)\ than) \W+ \d .*
    """,
    re.IGNORECASE | re.VERBOSE,
)


def has_words(text: str) -> bool:
    """Return whether the text has a word of three or more letters that spells no number."""
    return _WORD.search(text) is not None


def is_heading(cells: Sequence[str]) -> bool:
    """Return whether a row holds only names, so that it cannot be meant as values."""
    if any(is_number(cell) or _DECORATED_NUMBER.fullmatch(cell) for cell in cells):
        return False
    return any(cell and not MISSING.fullmatch(cell) for cell in cells)


def may_be_title(cells: Sequence[str]) -> bool:
    """Return whether a row is a title if a heading follows it, as `Rate,100` or `""` would be."""
    return not any(cells) or (has_words(cells[0]) and not MISSING.fullmatch(cells[0]))
