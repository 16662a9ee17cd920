"""Extraction of the date and price of every data row. No line that could hold a price is skipped."""

import itertools
import re
import sys
from collections.abc import Sequence

import numpy as np
import pandas as pd

from sb3_dpg.trading.price_io import dates, names, numbers
from sb3_dpg.trading.price_io.layout import DELIMITERS, Layout, count_used_cells, detect_layout, split_line

_LINE_REGEX = re.compile(r"(?!\Z)([^\r\n]*)(?:\r\n?|\n|\Z)")


def parse_table(
    text: str, column: str | int | None, features: Sequence[str], read_opens: bool
) -> tuple[pd.DataFrame, Layout]:
    """Return the text columns "date", "time", "offset" and "price", indexed by line number, and the table's layout.

    The columns of `features` follow, and with `read_opens` those of the opens, each labelled by its index in the file.

    Only empty rows, summary rows and repeats of the preamble may appear between data rows. Other text may appear above
    and below them, unless it resembles data. Any other line raises ValueError.
    """
    layout = detect_layout([match[1] for match in itertools.islice(_LINE_REGEX.finditer(text), 300)], column, features)
    open_columns = names.find_open_columns(layout.header, layout.price_column) if read_opens else []
    extra_columns = sorted({*layout.feature_columns, *open_columns})
    labels = ["date", "time", "offset", "price", *extra_columns]
    column_count, preamble_rows = len(layout.sample[0]), {*map(tuple, layout.preamble)}
    named_count = count_used_cells(layout.header) or column_count
    symbol_columns, first_symbols = names.find_columns(names.SYMBOL_PATTERN, layout.header), ""
    line_numbers, cells, footer_error = [], list[str](), None
    for line_number, (line,) in enumerate(map(re.Match.groups, _LINE_REGEX.finditer(text)), 1):
        row, is_preamble = split_line(line, layout.delimiter), line_number <= len(layout.preamble)
        timestamp, price = "".join(row[layout.date_column :][:1]), "".join(row[layout.price_column :][:1])
        time = "" if layout.time_column is None else "".join(row[layout.time_column :][:1])
        if is_preamble or not (match := dates.TIMESTAMP_REGEX.fullmatch(f"{timestamp} {time}" if time else timestamp)):
            is_empty = not any(row) or (len(row) == column_count and not timestamp and not price)
            if not (
                is_empty or names.SUMMARY_REGEX.match(timestamp) or (not is_preamble and tuple(row) in preamble_rows)
            ):
                error = ValueError(f"line {line_number}: cannot parse {line[:100]!r} as a row with a date and a price")
                is_damaged = numbers.is_number(price) or re.fullmatch(r"\d\d[\d\W]*", timestamp)
                if (is_damaged and not is_preamble) or _resembles_data(line):
                    raise error
                footer_error = footer_error or (None if is_preamble else error)
            continue
        if footer_error:  # that line was inside the table
            raise footer_error
        if not len(row) == column_count == named_count and any(cell not in ("", timestamp) for cell in row):
            _check_alignment(row, line_number, layout, named_count)
        symbols = ", ".join(row[index] for index in symbol_columns) if symbol_columns and price else first_symbols
        if symbols != (first_symbols := first_symbols or symbols):
            raise ValueError(f"line {line_number}: expected one asset, got {first_symbols!r} and {symbols!r}")
        line_numbers.append(line_number)
        cells += (*map(sys.intern, match.groups("")), price)  # dates and times repeat, so sharing them saves memory
        cells += ("".join(row[index : index + 1]) for index in extra_columns)

    # If the file ends inside the last price, only the length of that price can show it.
    *prices, last_price = [*filter(None, cells[3 :: len(labels)])] or [""]
    if len(prices) >= 5 and text.endswith(last_price) and len(last_price) < min(map(len, prices)):
        raise ValueError(f"line {line_numbers[-1]}: the price {last_price!r} may be truncated; if not, add a newline")
    rows = pd.DataFrame(np.array(cells, object).reshape(-1, len(labels)), line_numbers, labels)
    return rows, layout


def _check_alignment(row: list[str], line_number: int, layout: Layout, named_count: int) -> None:
    """Raise ValueError if the cells of `row` could be shifted against those of the header or of the other rows."""
    column_count, used_count = len(layout.sample[0]), count_used_cells(row)
    if len(row) == column_count >= named_count and used_count <= len(layout.header):
        # A cell without a name could be the overflow from a number that was split at an unquoted comma.
        rows = layout.sample if used_count == named_count else [row]
        if used_count == named_count < len(layout.header) or not all(_has_split_number(r, layout) for r in rows):
            return
    expected_count = named_count if len(row) == column_count else column_count
    cause = "a truncated line or a missing cell" if len(row) < expected_count else f"an unquoted {layout.delimiter!r}"
    raise ValueError(f"line {line_number}: expected {expected_count} cells, got {len(row)}; check for {cause}")


def _has_split_number(row: list[str], layout: Layout) -> bool:
    cells = ["" if index == layout.date_column else cell for index, cell in enumerate(row[: layout.price_column + 2])]
    return layout.delimiter == "," and bool(re.search(r"(^|,)[^\d,]*\d+,\d", ",".join(cells)))


def _resembles_data(line: str) -> bool:
    """Return whether, with some delimiter, `line` has a date and a number, and digits in most of its cells."""
    for delimiter in DELIMITERS if line[:1].isdigit() else DELIMITERS.strip(" "):
        row = [*filter(None, split_line(line.replace('"', ""), delimiter))]
        has_date = any(dates.is_date(cell, allow_numeric=index == 0) for index, cell in enumerate(row))
        digit_cell_count = sum(bool(re.search(r"\d", cell)) for cell in row)
        if has_date and any(map(numbers.is_number, row[1:])) and digit_cell_count > max(len(row) / 2, 1):
            return True
    return False
