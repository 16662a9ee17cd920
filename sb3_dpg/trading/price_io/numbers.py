"""Parsing of locale-formatted numbers. One format must fit the entire column."""

import re

import numpy as np
import pandas as pd

MISSING_VALUES = {
    *("", ".", "-", "--", "\u2013", "\u2014"),
    *("null", "none", "nan", "na", "n/a", "n.a.", "nd", "#n/a", "#n/a n/a"),
}
MISSING_LABELS = {"", "null", "nan", "n/a", "#n/a"}
"""In a column of text, the other `MISSING_VALUES`, such as "none", are labels."""

_CURRENCY = r"[A-Z]{0,3}[$\u00a2-\u00a5\u20a0-\u20c0\uffe5]|[A-Z]{3}|kr\.?|z\u0142|K\u010d|Rs\.?|Fr\.|[元円원]"


def _compile_number_regex(decimal: str, thousands: str) -> re.Pattern[str]:
    separator = rf"[{thousands}\s'\u2019]"
    integer = rf"\d+|[1-9]\d{{0,2}}(?:{separator}\d{{2,3}}){{0,6}}{separator}\d{{3}}"
    number = rf"[-+]?(?:(?:{integer})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"
    return re.compile(rf"(?:{_CURRENCY})?\s*({number})\s*(?:{_CURRENCY})?")


_NUMBER_REGEXES = {".": _compile_number_regex(".", ","), ",": _compile_number_regex(",", ".")}


def is_number(cell: str) -> bool:
    """Return whether `cell` is a valid number with either decimal separator."""
    return any(regex.fullmatch(cell) for regex in _NUMBER_REGEXES.values())


def drop_missing(cells: pd.Series) -> pd.Series:
    """Return the text `cells` that are not one of `MISSING_VALUES`."""
    return cells[np.array([cell.lower() not in MISSING_VALUES for cell in cells], bool)]


def parse_numbers(
    cells: pd.Series, label: str, decimal: str | None, sample: list[list[str]], delimiter: str
) -> pd.Series:
    """Convert text, indexed by line number, to floats. Error messages call a value `label`.

    If `decimal` is None and `cells` is valid with both separators, the other numbers in the `sample` rows determine it.
    If they do not, a comma `delimiter` implies ".".
    """
    unique_cells = cells.drop_duplicates()
    first_invalid_lines = {
        separator: next((line for line, cell in unique_cells.items() if not regex.fullmatch(cell)), None)
        for separator, regex in _NUMBER_REGEXES.items()
        if decimal in (None, separator)
    }
    separators = [separator for separator, line in first_invalid_lines.items() if line is None]
    if not separators:
        line = max(line for line in first_invalid_lines.values() if line is not None)
        context = "in the number format of the other rows" if decimal is None else f"with decimal={decimal!r}"
        raise ValueError(f"line {line}: cannot parse the {label} {cells[line]!r} {context}")
    if len(separators) > 1 and len(ambiguous := unique_cells[unique_cells.str.contains(r"\d[.,]\d")]):
        others = [cell.removesuffix("%") for row in sample for cell in row if is_number(cell.removesuffix("%"))]
        separators = [key for key, regex in _NUMBER_REGEXES.items() if all(map(regex.fullmatch, others))]
        if len(separators) > 1 and delimiter == "," and not ambiguous.str.contains(",").any():
            separators = ["."]
        if len(separators) != 1:
            cause = f"{ambiguous.iloc[0]!r} could have a decimal or a thousands separator"
            raise ValueError(f"line {ambiguous.index[0]}: {cause}; pass decimal='.' or decimal=','")
    number_texts = unique_cells.str.extract(f"^{_NUMBER_REGEXES[separators[0]].pattern}$", expand=False)
    values = number_texts.str.replace(rf"[^-+\deE{separators[0]}]", "", regex=True).str.replace(",", ".").astype(float)
    return cells.map(values.set_axis(unique_cells))
