"""A reader for CSV price files exported by data vendors and spreadsheets."""

import csv
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np
import pandas as pd

from sb3_dpg.common import validation
from sb3_dpg.trading.price_io import dates, names, numbers, table

MAX_FILE_BYTES = 10**9


def read_prices(
    path: str | os.PathLike[str],
    column: str | int | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> pd.Series:
    """Read the closing prices from a CSV file, detecting its delimiter, header, and date and number formats.

    :param path: Path of a file of at most 1 GB.
    :param column: Name or zero-based index of the price column. The default is the adjusted close if the file has
        one, otherwise the close.
    :param dayfirst: Whether 01/02/2025 is 1 February. Required only if every date is valid in both orders.
    :param decimal: Decimal separator, "." or ",". Required only if every number is valid with both, as 1,287 is.
    :param encoding: Text encoding, such as "gbk". The default accepts UTF-8, UTF-16 and Windows-1252, or Shift JIS
        in place of the last if `column` is Japanese.
    :return: A float Series named "close", sorted by its DatetimeIndex "date". Rows without a price are dropped, never
        filled, and so are zeros that precede the first price.
    :raises ValueError: If the file is malformed or ambiguous. The message gives the path, the line and the cause.
    """
    return read_price_table(path, (), column, dayfirst, decimal, encoding, read_opens=False).closes


class PriceTable(NamedTuple):
    """The columns of one asset, as they are in a file or a DataFrame."""

    closes: pd.Series
    """The result of `validate_prices`."""
    price_name: str
    """The name of the column that `closes` comes from."""
    opens: pd.DataFrame
    """The columns of `names.find_open_columns`, in any row order."""
    features: pd.DataFrame
    """Numbers or text labels, with the rows of `opens`."""
    utc_offsets: pd.Series
    """The UTC offset of the naive timestamps, with the rows of `opens`; 0 if the source states none."""


def read_price_table(
    path: str | os.PathLike[str],
    features: Sequence[str] = (),
    column: str | int | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    *,
    read_opens: bool = True,
) -> PriceTable:
    """Read the closes, the opens and the columns named in `features`. See `read_prices` for the other parameters."""
    validation.check_choice("dayfirst", dayfirst, (None, True, False))
    validation.check_choice("decimal", decimal, (None, ".", ","))
    if (file_bytes := Path(path).stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path}: the file size must be at most {MAX_FILE_BYTES / 1e9:g} GB, got {file_bytes:,} bytes")
    # Much Western text is also valid Shift JIS, so only a `column` in Japanese script selects the latter.
    code_page = "shift_jis" if max(f" {column}") >= "\u3040" else "cp1252"
    # A one-byte sample leaves the choice to validity alone: the library's statistics misjudge tables of numbers.
    encodings = [encoding.removesuffix("-sig")] if encoding else ["utf_8", "utf_16", code_page]
    decoded = charset_normalizer.from_path(path, steps=1, chunk_size=1, threshold=np.inf, cp_isolation=encodings).best()
    if decoded is None:
        raise ValueError(f"{path}: cannot decode the file with encoding={encoding!r}; pass its encoding")
    try:
        return _parse_text(str(decoded), features, column, dayfirst, decimal, read_opens)
    except (ValueError, csv.Error) as error:
        hint = "" if encoding or str(error).isascii() else f" (decoded as {decoded.encoding}; if wrong, pass encoding)"
        raise ValueError(f"{path}: {error}{hint}") from error


def _parse_text(
    text: str,
    features: Sequence[str],
    column: str | int | None,
    dayfirst: bool | None,
    decimal: str | None,
    read_opens: bool,
) -> PriceTable:
    rows, layout = table.parse_table(text.replace("\uff0e", "."), column, features, read_opens)  # full-width point
    parse_numbers = functools.partial(
        numbers.parse_numbers, decimal=decimal, sample=layout.sample, delimiter=layout.delimiter
    )
    if (price_cells := numbers.drop_missing(rows["price"])).empty:
        raise ValueError("found no prices")
    timestamps, utc_offsets = dates.parse_timestamps(rows, dayfirst)
    price_timestamps, prices = timestamps[rows.index.isin(price_cells.index)], parse_numbers(price_cells, "price")
    # Some vendors write 0 for the days before an asset's first quote.
    is_quoted = ~(price_timestamps < price_timestamps[prices != 0].min())
    opens = {
        index: parse_numbers(numbers.drop_missing(rows[index]), layout.header[index])
        for index in (names.find_open_columns(layout.header, layout.price_column) if read_opens else ())
    }
    feature_values = {
        name: parse_feature(rows[index], name, parse_numbers)
        for name, index in zip(features, layout.feature_columns, strict=True)
    }
    return PriceTable(
        closes=validate_prices(prices.set_axis(price_timestamps)[is_quoted], prices.index[is_quoted]),
        price_name="".join(layout.header[layout.price_column :][:1]) or f"column {layout.price_column}",
        opens=pd.DataFrame(opens, rows.index).set_axis(timestamps),
        features=pd.DataFrame(feature_values, rows.index).set_axis(timestamps),
        utc_offsets=pd.Series(utc_offsets, timestamps),
    )


def parse_feature(cells: pd.Series, name: str, parse_numbers: Callable[[pd.Series, str], pd.Series]) -> pd.Series:
    """Return the text `cells` that are not missing: as floats if any is a number, otherwise as lowercase labels."""
    values = numbers.drop_missing(cells)
    if values.str.lower().isin(["true", "false"]).all():
        return (values.str.lower() == "true").astype(float)
    # A negative number may have a minus sign, brackets or a trailing hyphen.
    texts = values.str.replace("%", "").str.replace(r"^\u2212(.+)|^\((.+)\)$|(.+)-$", r"-\1\2\3", regex=True)
    if any(map(numbers.is_number, texts.drop_duplicates().head(1000))):
        return parse_numbers(texts, f"{name!r} value") / np.where(values.str.contains("%"), 100, 1)
    labels = cells.str.normalize("NFKC").str.lower()
    return labels[~labels.isin(numbers.MISSING_LABELS)]


def validate_prices(prices: pd.Series, line_numbers: pd.Index | None = None) -> pd.Series:
    """Check a price series, sort it and drop its missing values and duplicate rows.

    :param prices: Numeric Series indexed by date or row number.
    :param line_numbers: Line of each price in its file, for error messages.
    :return: A float Series named "close" with a unique, ascending index named "date".
    :raises ValueError: If a price is not positive and finite, or if a date is missing or has conflicting prices.
    """
    if not pd.api.types.is_numeric_dtype(prices) or not (
        isinstance(prices.index, pd.DatetimeIndex | pd.PeriodIndex)
        or pd.api.types.is_numeric_dtype(prices.index)
        or prices.index.inferred_type == "date"
    ):
        raise ValueError(
            f"prices must be numbers indexed by date or row number, got dtype {prices.dtype} and index dtype "
            f"{prices.index.dtype}; use read_prices to parse text"
        )
    rows = pd.DataFrame({"close": prices.astype(float), "line": line_numbers}).dropna(subset="close")
    rows = rows.sort_index(kind="stable")
    closes, is_duplicate = rows["close"], rows.index.duplicated()
    if closes.empty:
        raise ValueError("prices must not be empty, got no prices")
    for is_invalid, message in (
        (rows.index.isna(), "the price {price:g} has no date"),
        (~((closes > 0) & np.isfinite(closes)), "prices must be positive and finite, got {price:g} on {date}"),
        (is_duplicate & (closes != closes.shift()), "duplicate date {date} with different prices"),
    ):
        for date, price, line in rows[is_invalid].head(1).itertuples():
            cause = message.format(price=price, date=str(date).removesuffix(" 00:00:00"))
            raise ValueError(cause if line is None else f"line {line}: {cause}")
    return closes[~is_duplicate].rename_axis("date")
