"""Detection of a table's delimiter, header rows, date column and price column from the first lines of its file."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sb3_dpg.trading.price_io import dates, names, numbers

DELIMITERS = "\t;|, "


class Layout(NamedTuple):
    """The structure of a price file."""

    delimiter: str
    preamble: list[list[str]]  # the rows above the data
    header: list[str]  # the row that names the columns, if any
    sample: list[list[str]]  # the first data rows, of equal length
    date_column: int
    time_column: int | None
    price_column: int
    feature_columns: list[int]


def split_line(line: str, delimiter: str) -> list[str]:
    """Split one line into stripped cells. An unclosed quote is kept as text, so it cannot absorb the next lines."""
    if '"' not in line and delimiter != " ":
        return [*map(str.strip, line.split(delimiter))]
    cells = next(csv.reader([line.strip(" ") + "\n"], delimiter=delimiter, skipinitialspace=True))
    return ['"' * cell.endswith("\n") + cell.strip() for cell in cells]


def count_used_cells(row: list[str]) -> int:
    """Return the length of `row` without its trailing empty cells."""
    return max((index + 1 for index, cell in enumerate(row) if cell), default=0)


def detect_layout(lines: list[str], column: str | int | None, features: Sequence[str]) -> Layout:
    """Infer the layout from the first `lines` of a file. `column` and `features` are those of `read_price_table`."""
    delimiter, date_column, column_count = _find_dates(lines)
    rows = [split_line(line, delimiter) for line in lines]
    has_date = [len(row) == column_count and dates.is_date(row[date_column], allow_numeric=True) for row in rows]
    has_number = [any(map(numbers.is_number, row[:date_column] + row[date_column + 1 :])) for row in rows]
    is_header = [bool(names.find_columns(names.HEADER_PATTERN, row)) for row in rows]

    # A title can contain a date, so start at a date with a number. Then include adjacent rows that could be data.
    start = max(range(len(rows)), key=lambda index: (has_date[index], has_number[index]))
    while start and (not any(rows[start - 1]) or has_date[start - 1] or has_number[start - 1] > is_header[start - 1]):
        start -= 1
    sample = [rows[index] for index in range(start, len(rows)) if has_date[index]]
    headers = [row for row in reversed(rows[:start]) if len(row) > 1 and any(row)]
    headers = [row for row in headers if count_used_cells(row) >= min(count_used_cells(headers[0]), column_count)]
    header = next((row for row in headers if is_header[rows.index(row)]), [])

    time_columns = {i for i, cell in enumerate(sample[0]) if re.fullmatch(dates.TIME_PATTERN, cell, re.IGNORECASE)}
    time_columns |= {i for i in names.find_columns("time", header[:column_count]) if len(sample[0][i]) == 6}  # hhmmss
    feature_columns = [_find_feature_column(headers, name, column_count) for name in features]
    candidates = set(range(column_count)) - {date_column, *time_columns}
    price_column, header = _find_price_column(headers, header, sample, candidates, feature_columns, column)
    if any(header[date_column:][:1]):  # side-by-side tables repeat the date column, so take the nearest to the left
        date_columns = [index for index, name in enumerate(header) if name == header[date_column]]
        date_column, *feature_date_columns = (
            max([date_column, *(index for index in date_columns if index < value_column)])
            for value_column in (price_column, *feature_columns)
        )
        for name, feature_date_column in zip(features, feature_date_columns, strict=True):
            if feature_date_column != date_column:
                raise ValueError(f"the feature {name!r} and the price have different date columns; join them by date")
    time_column = max(time_columns & {date_column - 1, date_column + 1}, default=None)
    return Layout(delimiter, rows[:start], header, sample, date_column, time_column, price_column, feature_columns)


def _find_dates(lines: list[str]) -> tuple[str, int, int]:
    """Return the combination of delimiter, date column and column count that fits the most lines."""
    scores: Counter[tuple[str, int, int]] = Counter()
    for delimiter in DELIMITERS:
        rows = [row for line in lines if len(row := split_line(line, delimiter)) > 1]
        # A plain number counts as a date only under a date header or, if the file has none, in the first column.
        named_columns = {index for row in rows for index in names.find_columns(names.DATE_PATTERN, row)} or {0}
        for row in rows:
            for index, cell in enumerate(row):
                if dates.is_date(cell, allow_numeric=index in named_columns):
                    weight = 1 if numbers.is_number(cell) else 2  # a number is weaker evidence than a text date
                    scores[delimiter, index, len(row)] += weight * (1 if delimiter == " " else 5)
    if not scores:
        raise ValueError(f"found no row with a date and a price in the first {len(lines)} lines; expected CSV")
    return scores.most_common(1)[0][0]


def _describe_columns(headers: list[list[str]], column_count: int) -> str:
    labels = [" ".join(row[i] for row in headers[2::-1] if any(row[i:][:1])) for i in range(min(column_count, 50))]
    return f"the columns {dict(enumerate(labels))}" if any(labels) else f"no header and {column_count} columns"


def _find_feature_column(headers: list[list[str]], name: str, column_count: int) -> int:
    matches = next(filter(None, (names.find_named_columns(name, row[:column_count]) for row in headers)), set())
    if len(matches) != 1:
        columns = _describe_columns(headers, column_count)
        raise ValueError(f"the feature {name!r} matches {len(matches)} columns, expected 1. The file has {columns}")
    return matches.pop()


def _find_price_column(
    headers: list[list[str]],
    header: list[str],
    sample: list[list[str]],
    candidates: set[int],
    feature_columns: list[int],
    column: str | int | None,
) -> tuple[int, list[str]]:
    """Return the only matching column, and the row of `headers` (from bottom to top) that names it, else `header`."""
    matches = candidates & {column} if not isinstance(column, bool) else set()
    for row in headers:
        if isinstance(column, str):
            matches = names.find_named_columns(column, row) & candidates
        elif column is None:
            matches = names.find_price_columns(row, candidates, feature_columns)
        if matches and not isinstance(column, int):
            header = row
            break
    if column is None:
        matches = matches or {i for i in candidates - {*feature_columns} if _could_hold_numbers(i, headers, sample)}
        # A name such as "Volume" overrides a title or group name above it, and rules out the only numeric column.
        if any(matches & names.find_columns(names.NON_PRICE_PATTERN, row) for row in [*headers[:1], header]):
            matches = set()
    if len(matches) == 1:
        return matches.pop(), header

    cause = "several columns could be the price column" if matches else "found no column of closing prices"
    cause = cause if column is None else f"column={column!r} matches {len(matches)} price columns, expected 1"
    columns = _describe_columns(headers, len(sample[0]))
    raise ValueError(f"{cause}. The file has {columns}; set column to a name or a zero-based index")


def _could_hold_numbers(index: int, headers: list[list[str]], sample: list[list[str]]) -> bool:
    """Return whether a column has a number in `sample`, or has a name and no value yet, like an asset listed later."""
    cells = [row[index] for row in sample if row[index].lower() not in numbers.MISSING_VALUES]
    if not cells:
        return any(any(row[index:][:1]) for row in headers)
    return any(re.match(r"[A-Z]{0,3}\W+\d|\d", cell) for cell in cells)
