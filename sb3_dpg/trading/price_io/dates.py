"""Parsing of dates and times. One field order must fit the entire column, and no other order may fit it."""

import re
import unicodedata

import numpy as np
import pandas as pd

TIME_PATTERN = r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?:\s?[ap]m)?"

_WORD = r"[^\W\d_]{3,12}\.?"
_SEPARATOR = r"(?:[-/.\s年月]|[,.년월]\s|\sde\s)"
_FIELD = rf"(?:\d{{1,4}}(?:st|nd|rd|th)?|{_WORD})"
_YEAR_MONTH = rf"\d{{4}}[-/]\d\d|\d\d/\d{{4}}|{_WORD}[-\s]\d{{4}}"
_TEXT_DATE = rf"{_FIELD}{_SEPARATOR}{_FIELD}{_SEPARATOR}\d{{1,4}}[.日일]?|\d{{1,2}}{_WORD}\d{{2,4}}|{_YEAR_MONTH}"
_NUMERIC_DATE = r"\d{5,19}(?:\.\d+)?"
_COMPACT_MONTH = r"(?:1[789]|20)\d\d(?:0[1-9]|1[0-2])"
_OUT_OF_ORDER = "is out of order; sort the rows, or use YYYY-MM-DD"

TIMESTAMP_REGEX = re.compile(
    rf"(?:{_WORD},?\s)??(?P<date>{_TEXT_DATE}|{_NUMERIC_DATE})"
    rf"(?:(?:,?\s+|T)(?P<time>{TIME_PATTERN}|\d{{6}})\s?(?:z|[a-z]{{2,5}})?\s?(?P<offset>[-+]\d\d(?::?\d\d)?)?)?",
    re.IGNORECASE,
)

# Prefixes of the month names in English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTH_PATTERNS = (
    *("jan|ene|gen", "feb|fev", "mar|mrz|mrt|maa", "apr|avr|abr", "may|mai|mag|mei", "jun|juin|giu"),
    *("jul|juil|lug", "aug|aou|ago", "sep|set", "oct|okt|ott|out", "nov", "dec|dez|dic"),
)


def is_date(cell: str, allow_numeric: bool) -> bool:
    """Return whether `cell` has the format of a timestamp. A plain number counts only if `allow_numeric`."""
    match = TIMESTAMP_REGEX.fullmatch(cell)
    # The second pattern is a number with thousands separators, such as 1.150.000.
    if match is None or re.fullmatch(r"\d{1,3}([.\s]\d{3})+", cell):
        return False
    if re.fullmatch(_NUMERIC_DATE, match["date"]):
        return allow_numeric or match["time"] is not None
    return _split_date(match["date"])[1] != 0


def parse_timestamps(rows: pd.DataFrame, dayfirst: bool | None) -> tuple[pd.DatetimeIndex, pd.TimedeltaIndex]:
    """Convert the groups of `TIMESTAMP_REGEX`, indexed by line number, to naive local timestamps and UTC offsets.

    The time of day is kept only if some date has several. If a change of UTC offset repeats a time, all become UTC.
    """
    dates, times = rows["date"], rows["time"]
    compact_pattern = rf"{_COMPACT_MONTH}[0-3]\d(?:\d{{4}}|\d{{6}})?(?:\.0+)?"  # YYYYMMDD[hhmm[ss]]
    if not times.any() and all(re.fullmatch(compact_pattern, date) for date in dates):
        dates, times = dates.str[:8], dates.str[8:].str.replace(r"\..*", "", regex=True).str.ljust(6, "0")
    unique_dates = dates.drop_duplicates()
    is_numeric = re.fullmatch(r"(\d{5}|\d{9,})(\.\d+)?", dates.iloc[0])
    parsed_dates = _parse_numeric_dates(unique_dates) if is_numeric else _parse_text_dates(unique_dates, dayfirst)
    timestamps = pd.DatetimeIndex(parsed_dates)[pd.factorize(dates)[0]] + _parse_times(times)
    offset_texts = rows["offset"].drop_duplicates().str.replace(":", "")
    signs = np.where(offset_texts.str[0] == "-", -1, 1)
    offsets = (_parse_times(offset_texts.str[1:].str.ljust(6, "0")) * signs)[pd.factorize(rows["offset"])[0]]
    if timestamps.has_duplicates and (timestamps - offsets).nunique() > timestamps.nunique():
        timestamps, offsets = timestamps - offsets, offsets * 0
    is_daily = timestamps.normalize().nunique() == timestamps.nunique()
    return timestamps.normalize() if is_daily else timestamps, offsets


def _reject_first(cells: pd.Series, is_invalid: pd.Series, cause: str) -> None:
    """Raise ValueError for the first of `cells`, indexed by line number, where `is_invalid` is true."""
    for line, cell in cells[is_invalid].head(1).items():
        raise ValueError(f"line {line}: {cell!r} {cause}")


def _find_order_reversals(dates: pd.Series) -> pd.Series:
    """Return a mask of the dates that break the ascending or descending order of the first two."""
    steps = dates.diff().dt.total_seconds()
    return steps * steps.head(2).sum() < 0


def _split_date(date: str) -> list[int]:
    """Return the three fields of a date. A month name becomes the middle field, negated, or 0 if unknown."""
    if compact := re.fullmatch(r"(\d{2}|\d{4})(\d\d)(\d\d)(?:\.0+)?", date):
        return [*map(int, compact.groups())]
    ascii_date = unicodedata.normalize("NFKD", date).encode("ascii", "replace").decode().lower()
    fields = [int(field) for field in re.findall(r"\d+", ascii_date)]
    for word in re.findall(r"[a-z]{3,}", ascii_date.replace("?", "")):
        month = next((number for number, pattern in enumerate(_MONTH_PATTERNS, 1) if re.match(pattern, word)), 0)
        return [fields[0] if len(fields) > 1 else 1, -month, fields[-1]]
    if re.fullmatch(r"\d+[-/]\d+", date):  # year and month
        return [max(fields), min(fields), 1]
    return fields if len(fields) == 3 else [0, 0, 0]


def _assemble_dates(years: pd.Series, months: pd.Series, days: pd.Series) -> pd.Series:
    """Return the dates with the given fields, or NaT where they are invalid."""
    years = years.where(years >= 100, years + np.where(years + 2000 > pd.Timestamp.now().year + 1, 1900, 2000))
    digits = (years * 10_000 + months * 100 + days).where(years.between(1678, 2261) & (months < 13) & (days < 32), 0)
    return pd.to_datetime(digits, format="%Y%m%d", errors="coerce")


def _parse_text_dates(dates: pd.Series, dayfirst: bool | None) -> pd.Series:
    """Parse unique dates, indexed by line number, in the only field order that fits all of them."""
    if (is_month := dates.str.fullmatch(_COMPACT_MONTH)).all():
        _reject_first(dates, is_month, "could be YYYYMM or YYMMDD; use YYYY-MM-DD")
    fields = pd.DataFrame(map(_split_date, dates), dates.index)
    first, middle, last, has_month_name = fields[0], fields[1].abs(), fields[2], fields[1] < 0
    year_first = _assemble_dates(first, middle, last)
    day_first = _assemble_dates(last, middle, first).mask(first > 31, year_first)
    month_first = _assemble_dates(last, first, middle).mask(has_month_name | (first > 31), day_first)
    readings = [*{None: [day_first, month_first], True: [day_first], False: [month_first]}[dayfirst], year_first]
    context = "in the field order of the other rows" if dayfirst is None else f"with dayfirst={dayfirst}"
    _reject_first(dates, max(readings, key=pd.Series.count).isna(), f"is not a valid date {context}")
    readings = [reading for reading in readings if reading.notna().all()]

    # Row order is the only check on two-digit years, mixed formats, and days and months swapped by a spreadsheet.
    is_swappable = (day_first - month_first).abs() > pd.Timedelta(0)
    if (fields.max(axis=1) < 100).any() or (first > 31).nunique() > 1 or is_swappable.any():
        _reject_first(dates, min(map(_find_order_reversals, readings), key=pd.Series.sum), _OUT_OF_ORDER)

    # With two-digit years, consecutive days in one order are consecutive years in the other.
    if readings[-1] is year_first and not _find_order_reversals(year_first).any():
        skips_weekends = (year_first.dt.dayofweek < 5).all() and 7 <= np.ptp(year_first).days < np.ptp(readings[0]).days
        if _find_order_reversals(readings[0]).any() or (skips_weekends and dayfirst is None):
            return year_first
        is_period_boundary = year_first.dt.is_month_start | year_first.dt.is_month_end
        if dayfirst is None and (year_first.dt.year.duplicated().any() or is_period_boundary.all()):
            cause = "could have its year first or last; if last, pass dayfirst, otherwise use YYYY-MM-DD"
            _reject_first(dates, year_first != readings[0], cause)
    if dayfirst is None and day_first.notna().all() and month_first.notna().all():
        _reject_first(dates, is_swappable, "is valid both day-first and month-first, like all dates; pass dayfirst")
    return readings[0]


def _parse_numeric_dates(dates: pd.Series) -> pd.Series:
    """Parse unique spreadsheet serial dates, or Unix timestamps in s, ms, us or ns, indexed by line number."""
    values = pd.to_numeric(dates, errors="coerce")
    if is_serial := values.iloc[0] < 100_000:
        seconds, min_seconds = np.round((values - 25_569) * 86_400), -1.4e9  # 25,569 is 1970-01-01
    else:
        seconds, min_seconds = values / 1000 ** np.ceil(np.log10(values.clip(1e8) / 4.1e9) / 3), 1e8
    # The range excludes other formats, such as DDMMYYYY and YYYYMMDDhh, that would pass for Unix timestamps.
    is_in_range = seconds.between(min_seconds, pd.Timestamp.now().timestamp() + 366 * 86_400)
    _reject_first(dates, ~is_in_range, "is neither a serial date nor a Unix timestamp between 1973 and next year")
    parsed = pd.to_datetime(np.round(seconds * 1000).astype("int64"), unit="ms")
    _reject_first(dates, _find_order_reversals(parsed) & is_serial, _OUT_OF_ORDER)
    return parsed


def _parse_times(times: pd.Series) -> pd.TimedeltaIndex:
    """Parse 12-hour or 24-hour times of day, indexed by line number. An empty string is midnight."""
    total_seconds = []
    for line, time in times.drop_duplicates().items():
        hours, minutes, seconds = [*map(float, re.findall(r"\d\d?(?:\.\d+)?", time)), 0.0, 0.0, 0.0][:3]
        if hours > 24 or minutes > 59 or seconds > 60:
            raise ValueError(f"line {line}: {time!r} is not a valid time of day")
        hours = hours % 12 + 12 * ("p" in time.lower()) if time.lower().endswith("m") else hours
        total_seconds.append(3600 * hours + 60 * minutes + seconds)
    return pd.to_timedelta(total_seconds, unit="s")[pd.factorize(times)[0]]
