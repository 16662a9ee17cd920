"""Conversion of files, Series and DataFrames to one validated table per asset."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from sb3_dpg.common import validation
from sb3_dpg.trading.price_io import PriceTable, names, numbers, parse_feature, read_price_table, validate_prices

Source: TypeAlias = str | os.PathLike[str] | pd.Series | pd.DataFrame
Prices: TypeAlias = Source | Sequence[Source] | Mapping[str, Source]

MAX_LABELS = 30
MAX_OPEN_OFFSET = 0.1
"""Bound on the median of log(open / close). A greater offset means that the two have different units."""
COPIED_OPEN_WINDOW = 20
"""An open is ignored if most opens in this many rows before it equal their previous close."""


class Asset(NamedTuple):
    """One asset's data. The Series and the DataFrame share an ascending index without duplicates."""

    name: str
    price_name: str
    """The name of the column that `closes` comes from."""
    closes: pd.Series
    opens: pd.Series
    """In the units of `closes`; NaN where there is no open, or where it is ignored."""
    n_ignored_opens: int
    """See `COPIED_OPEN_WINDOW`."""
    utc_offsets: pd.Series
    """See `PriceTable`."""
    features: pd.DataFrame
    """The latest value of each feature, a float or a text label; NaN before its first."""
    n_stale_rows: int
    """The number of rows in which some feature's value comes from an earlier date."""

    def is_intraday(self) -> bool:
        """Return whether some date has several rows."""
        return isinstance(self.closes.index, pd.DatetimeIndex) and self.closes.index.normalize().has_duplicates


def load_assets(prices: Prices | None, features: Sequence[str], read_opens: bool, **read_kwargs: Any) -> list[Asset]:
    """Read and validate each asset of `prices`.

    :param prices: A file path, a Series, a DataFrame, or a list or a dict of those. A DataFrame holds several assets
        if it has a symbol column, two levels of columns, or only one column of closes per asset.
    :param features: Names of the feature columns, which every asset must have.
    :param read_opens: False ignores the opens, valid or not.
    :param read_kwargs: Arguments of `read_prices`. Only `column` applies to a DataFrame.
    """
    is_collection = isinstance(features, Collection) and not isinstance(features, str)
    if not is_collection or not all(isinstance(name, str) for name in features):
        raise validation.make_value_error("features", features, "a list of column names")
    if len({*features}) < len(features):
        raise validation.make_value_error("features", features, "free of duplicates")
    sources = _name_sources(prices, len(features) == 0 and read_kwargs.get("column") is None)
    asset_names = [name for name, _ in sources]
    if not sources or len({name.casefold() for name in asset_names}) < len(sources):
        raise ValueError(f"prices must hold one or more assets with distinct names, got {asset_names}")
    assets = []
    for name, source in sources:
        file_table = None
        if isinstance(source, str | os.PathLike):
            file_table = read_price_table(source, features, read_opens=read_opens, **read_kwargs)
        try:
            assets.append(_make_asset(name, file_table or _convert_table(source, features, read_opens, read_kwargs)))
        except ValueError as error:
            raise ValueError(f"{source if file_table else name}: {error}") from error
    if len({isinstance(asset.closes.index, pd.DatetimeIndex) for asset in assets}) > 1:
        raise ValueError("prices must be indexed by date for all assets or for none")
    return assets


def _name_sources(prices: Any, allow_wide: bool) -> list[tuple[str, Any]]:
    if isinstance(prices, Mapping):
        return [(str(name), source) for name, source in prices.items()]
    if isinstance(prices, pd.DataFrame):
        return _split_frame(prices, allow_wide)
    sources = [*prices] if isinstance(prices, list | tuple) else [prices]
    if not all(isinstance(source, str | os.PathLike) for source in sources):
        return [("asset" if len(sources) == 1 else f"asset{i + 1}", source) for i, source in enumerate(sources)]
    paths = [Path(os.path.abspath(source)) for source in sources]
    if len({path.stem.casefold() for path in paths}) == len(paths):
        return [(path.stem, source) for path, source in zip(paths, sources, strict=True)]
    root = os.path.commonpath([path.parent for path in paths])
    return [(path.relative_to(root).as_posix(), source) for path, source in zip(paths, sources, strict=True)]


def _split_frame(frame: pd.DataFrame, allow_wide: bool) -> list[tuple[str, pd.DataFrame]]:
    """Return the name and the DataFrame of each asset in `frame`."""
    if frame.columns.nlevels == 2:  # (field, asset) or (asset, field)
        labels = [[*map(str, frame.columns.unique(level))] for level in (0, 1)]
        # A symbol can have a price's name, as NAV does, so the level with the preferred name holds the fields.
        ranks = [[bool(names.find_columns(pattern, row)) for pattern in names.PRICE_PATTERNS] for row in labels]
        level = int(ranks[0] > ranks[1])
        return [(str(name), frame.xs(name, axis=1, level=level)) for name in frame.columns.unique(level)]
    frame = _index_by_date(frame.reset_index() if frame.index.nlevels > 1 else frame)
    header = [*map(str, frame.columns)]
    if symbol_columns := names.find_columns(names.SYMBOL_PATTERN, header):
        return [(str(name), rows) for name, rows in frame.groupby(frame.iloc[:, min(symbol_columns)].map(str).values)]
    if allow_wide and not names.find_columns(f"{names.HEADER_PATTERN}|{names.NON_PRICE_PATTERN}", header):
        return [(name, frame.iloc[:, [index]]) for index, name in enumerate(header)]
    return [("asset", frame)]


def _index_by_date(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with a DatetimeIndex, from its index or its date column, or unchanged if it has neither."""
    index, header = frame.index, [*map(str, frame.columns)]
    if index.nlevels > 1:
        raise ValueError(f"the index must have one level, got {index.names}; pass several assets as one DataFrame")
    if pd.api.types.is_numeric_dtype(index):
        date_columns = [i for i, dtype in enumerate(frame.dtypes) if pd.api.types.is_datetime64_any_dtype(dtype)]
        date_columns = sorted(names.find_columns("date|datetime|timestamp|time", header)) or date_columns
        if not date_columns:
            return frame
        index, frame = pd.Index(frame.iloc[:, date_columns[0]]), frame.drop(columns=frame.columns[date_columns[0]])
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    timestamps = pd.to_datetime(index, format="ISO8601", errors="coerce")
    if not isinstance(timestamps, pd.DatetimeIndex) or (timestamps.isna() & index.notna()).any():
        raise ValueError(f"dates must be datetimes or ISO 8601 text, got {index[:3].tolist()}; pass the file instead")
    return frame.set_axis(timestamps)


def _remove_time_zone(index: pd.Index) -> tuple[pd.Index, pd.Series]:
    """Return `index` in naive local time, or in UTC if a local time repeats, and `PriceTable.utc_offsets`."""
    if getattr(index, "tz", None) is None:
        return index, pd.Series(pd.Timedelta(0), index)
    local_index, utc_index = index.tz_localize(None), index.tz_convert(None)
    naive_index = max(local_index, utc_index, key=pd.Index.nunique)
    return naive_index, pd.Series(naive_index - utc_index, naive_index)


def _convert_table(source: Any, features: Sequence[str], read_opens: bool, read_kwargs: dict[str, Any]) -> PriceTable:
    """Select the columns of a Series or a DataFrame by the rules that apply to a file."""
    if not isinstance(source, pd.Series | pd.DataFrame):
        raise ValueError(f"prices must be a file path, a Series or a DataFrame, got {type(source).__name__}")
    for name, value in read_kwargs.items():
        if value is not None and (name != "column" or isinstance(source, pd.Series)):
            raise validation.make_value_error(name, value, f"None when prices is a {type(source).__name__}")
    frame = _index_by_date(source.to_frame("close") if isinstance(source, pd.Series) else source)
    naive_index, utc_offsets = _remove_time_zone(frame.index)
    frame, header, column = frame.set_axis(naive_index), [*map(str, frame.columns)], read_kwargs.get("column")

    def get_only_match(matches: set[int], description: str) -> int:
        if len(matches) != 1:
            raise ValueError(f"{description} matches {len(matches)} of the columns {header[:50]}, expected 1")
        return matches.pop()

    def parse_column(index: int) -> pd.Series:
        values = frame.iloc[:, index].reset_index(drop=True)
        if pd.api.types.is_numeric_dtype(values):
            return values.astype(float)
        parse_numbers = functools.partial(numbers.parse_numbers, decimal=".", sample=[], delimiter=",")
        return parse_feature(values.dropna().astype(str).str.strip(), header[index], parse_numbers)

    def select_columns(indices: Mapping[Any, int]) -> pd.DataFrame:
        columns = {name: parse_column(index) for name, index in indices.items()}
        return pd.DataFrame(columns, pd.RangeIndex(len(frame))).set_axis(frame.index)

    feature_columns = {
        name: get_only_match(names.find_named_columns(name, header), f"the feature {name!r}") for name in features
    }
    candidates = set(range(len(header)))
    if column is None:
        matches = names.find_price_columns(header, candidates, feature_columns.values())
        other_columns = candidates.difference(feature_columns.values())
        if not matches and len(other_columns) == 1:
            matches = other_columns - names.find_columns(names.NON_PRICE_PATTERN, header)
    else:  # an integer is a label too: a position would depend on whether the dates are a column or the index
        matches = names.find_named_columns(str(column), header)
    price_column = get_only_match(matches, f"the price column (column={column!r})")
    open_columns = names.find_open_columns(header, price_column) if read_opens else []
    return PriceTable(
        closes=validate_prices(frame.iloc[:, price_column]),
        price_name=header[price_column],
        opens=select_columns({index: index for index in open_columns}).astype(float),
        features=select_columns(feature_columns),
        utc_offsets=utc_offsets,
    )


def _merge_duplicate_rows(frame: pd.DataFrame, description: str) -> pd.DataFrame:
    """Return `frame` sorted, with one row per date."""
    frame = frame[frame.index.notna()].sort_index(kind="stable")
    if not frame.index.has_duplicates:
        return frame
    groups = frame.groupby(level=0)
    has_conflict = (groups.nunique() > 1).any(axis=1)
    if has_conflict.any():
        raise ValueError(f"duplicate date {has_conflict.idxmax()} with different {description}")
    return groups.first()


def _make_opens(table: PriceTable) -> tuple[pd.Series, int]:
    """Return `Asset.opens` and `Asset.n_ignored_opens`."""
    closes = table.closes
    open_table = _merge_duplicate_rows(table.opens, "opens").reindex(closes.index)
    if (is_invalid := ((open_table < 0) | (open_table == np.inf)).any(axis=1)).any():
        raise ValueError(f"opens must be positive and finite, got an invalid one on {is_invalid.idxmax()}")
    open_columns = [values.where(values > 0) for _, values in open_table.items()]  # vendors write 0 for no open
    opens = open_columns[0] if open_columns else closes * np.nan
    unadjusted_closes = open_columns[1] if len(open_columns) == 2 else closes
    # Some vendors copy the previous close. A fill at that price would turn bid-ask bounce into a profit.
    is_copy = (opens / unadjusted_closes.shift() - 1).abs() < 1e-6
    # The row's own open does not count: filling only at opens that moved would bias the fill price.
    is_ignored = (is_copy.rolling(COPIED_OPEN_WINDOW).mean().shift() > 0.5) & opens.notna()
    if len(open_columns) == 2:
        opens = opens * closes / unadjusted_closes
    if abs(offset := np.log(opens / closes).dropna().median()) > MAX_OPEN_OFFSET:
        raise ValueError(
            f"the opens are typically {np.exp(offset):.3g} times {table.price_name!r}; adjust both alike, or pass "
            "fill='next_close'"
        )
    return opens.mask(is_ignored), int(is_ignored.sum())


def _make_asset(name: str, table: PriceTable) -> Asset:
    closes, (opens, n_ignored_opens) = table.closes, _make_opens(table)
    features = _merge_duplicate_rows(table.features, "features")
    for feature, values in features.items():
        if values.isna().all():
            raise ValueError(f"the feature {feature!r} has no values")
        if values.dtype == object and values.nunique() > MAX_LABELS:
            raise ValueError(
                f"the feature {feature!r} must hold numbers or at most {MAX_LABELS} distinct labels, got "
                f"{values.nunique()} such as {values.dropna().iloc[0]!r}"
            )
        if (is_infinite := values.isin([np.inf, -np.inf])).any():
            raise ValueError(f"the feature {feature!r} must be finite, got infinity on {is_infinite.idxmax()}")
    latest_features = features.ffill().reindex(closes.index)
    is_stale = features.reindex(closes.index).isna() & latest_features.notna()
    return Asset(
        name=name,
        price_name=table.price_name,
        closes=closes,
        opens=opens,
        n_ignored_opens=n_ignored_opens,
        utc_offsets=table.utc_offsets,
        features=latest_features,
        n_stale_rows=int(is_stale.any(axis=1).sum()),
    )
