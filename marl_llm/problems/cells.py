"""Recognises cells that hold no usable text: a spreadsheet's errors, and formulas that JSON has damaged."""

import re

_MISSING = re.compile(
    # Errors such as #DIV/0! and #NAME?, in any language. Only those for "not available" end in a letter.
    r"#[¡¿]?(?:[^\W\d_a-z]|[/_.0])+[!?]|#(?:N/A|N/A N/A|NA|NV|N/D|N/B|Н/Д|GETTING_DATA)|#{3,}|Err:5\d\d"  # noqa: RUF001
    # What databases, pandas and people write for an empty cell. "None" and "Na" are answers too often.
    r"|NaN|nan|NULL|N/A|n/a|<NA>|\\N|"
)
# In JSON, the backslash of \frac or \times must be doubled. Otherwise it makes a control character.
_DAMAGED = re.compile(
    r"\f(?:rac|orall)|\x08(?:oxed|egin|eta|inom|ar|mod)|\r(?:ight|ho\b)"
    r"|\t(?:imes\b|heta\b|riangle\b|frac\b|ext(?:bf)?\{|an(?=[\\(^{]))"
)


def is_missing(cell: object) -> bool:
    """Returns whether a cell is empty, or holds a mark for that, such as `#N/A`, `#DIV/0!` or `NULL`.

    Args:
        cell: a value of a `Row`.
    """
    if isinstance(cell, str):
        return bool(_MISSING.fullmatch(cell.strip()))
    return cell is None or (isinstance(cell, float) and cell != cell)


def undamaged(text: str) -> str:
    """Returns `text`, unless a LaTeX command in it has lost its backslash to one of JSON's escapes.

    Args:
        text: a question or an answer.

    Raises:
        ValueError: it is damaged.
    """
    if found := _DAMAGED.search(text):
        raise ValueError(f"{found[0]!r} has become a control character. In JSON, write each backslash twice.")
    return text
