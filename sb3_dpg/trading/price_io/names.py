# ruff: noqa: RUF001
"""Column names and row labels in the languages of the major markets."""

import re
import unicodedata
from collections.abc import Collection


def _normalize_name(name: str) -> str:
    """Reduce `name` to its lowercase letters and percent signs, without accents or a currency."""
    name = re.sub(r"\((in )?([A-Z]{3}|[元円원])\)|(?i:usd|eur|gbp)$", "", unicodedata.normalize("NFKD", name.strip()))
    return "".join(character for character in name.upper().lower() if character.isalpha() or character == "%")


def _join_names(names: str) -> str:
    """Convert comma-separated names to a pattern that matches their normalized forms."""
    return f"(?:{'|'.join(map(_normalize_name, names.split(',')))})"


_CLOSE = _join_names(
    "close, closing, close price, closing price, close last, Schluss, Schlusskurs, clôture, cours de clôture, cierre,"
    "precio de cierre, chiusura, prezzo di chiusura, fechamento, fecho, slot, slotkoers, slutkurs, stängningskurs,"
    "sluttkurs, lukkekurs, zamknięcie, kapanış, закрытие, цена закрытия, 收盘, 收盘价, 收盤, 收盤價, 收市價, 終値,"
    "종가, إغلاق, الإغلاق, ราคาปิด, giá đóng cửa, penutupan"
)
_LAST = _join_names("last, last price, PX_LAST, settle, settlement, settle price, settlement price, dernier, último")
_PRICE = _join_names("price, NAV, Kurs, zuletzt, cours, precio, prezzo, preço, koers, цена, 价格, 価格, 가격")
_ADJUSTED = "(?:split|dividend|and)*" + _join_names(
    "adj, adjusted, bereinigt, bereinigter, ajusté, ajustée, ajustado, aggiustata, 复权, 前复权, 后复权, 調整後, 수정"
)
_NAMES = (_CLOSE, _LAST, _PRICE)  # in order of preference
PRICE_PATTERNS = (*(f"{_ADJUSTED}{name}|{name}{_ADJUSTED}" for name in _NAMES), "adjusted|adjustmentclose", *_NAMES)
_OPEN = _join_names(
    "open, opening, open price, opening price, PX_OPEN, Eröffnung, Eröffnungskurs, Erster, ouverture, apertura,"
    "abertura, openingskoers, öppningskurs, otwarcie, açılış, открытие, цена открытия,"
    "开盘, 开盘价, 開盤, 開盤價, 始値, 시가"
)
_NON_PRICE = _join_names("open, high, low, vol, Stück, Stücke, Hoch, Tief, 开盘, 最高, 最低, 始値, 高値, 安値, 시가")
_NON_PRICE_PART = _join_names(
    "%, volum, change, return, dividend, split, turnover, trades, market cap, quantity, shares, open interest, Umsatz,"
    "wolumen, hacim, объем, 成交, 出来高, 거래량"
)
NON_PRICE_PATTERN = f"(?!{'|'.join(PRICE_PATTERNS[:3])})(?:{_NON_PRICE}(?:price)?|.*{_NON_PRICE_PART}.*)"
DATE_PATTERN = f"data|day|.*{_join_names('date, time, Datum, fecha, tarih, дата, 日期, 日付, 年月日, 날짜, 일자')}.*"
HEADER_PATTERN = "|".join([DATE_PATTERN, *PRICE_PATTERNS])
SYMBOL_PATTERN = _join_names("symbol, ticker, asset, ISIN, 代码, 股票代码, 銘柄コード, 종목코드")
SUMMARY_REGEX = re.compile(r"(?i)(grand |sub)?total|sum|average|avg|mean|median|min|max|count|gesamt|итого|合[计計]")


def find_columns(pattern: str, header: list[str]) -> set[int]:
    """Return the indices of the cells of `header` whose normalized names match `pattern`."""
    return {index for index, name in enumerate(header) if re.fullmatch(pattern, _normalize_name(name))}


def find_named_columns(name: str, header: list[str]) -> set[int]:
    """Return the indices of the cells of `header` that equal `name`, or else of those that differ only in case."""
    exact_matches = {index for index, cell in enumerate(header) if cell == name}
    return exact_matches or {i for i, cell in enumerate(header) if cell.strip().casefold() == name.strip().casefold()}


def find_price_columns(header: list[str], candidates: set[int], feature_columns: Collection[int]) -> set[int]:
    """Return the `candidates` with the most preferred price name. A feature counts only if no other column does."""
    for allowed in (candidates.difference(feature_columns), candidates):
        for pattern in PRICE_PATTERNS:
            if matches := allowed & find_columns(pattern, header):
                return matches
    return set()


def find_open_columns(header: list[str], price_column: int) -> list[int]:
    """Return the columns that give the opens in the units of `price_column`.

    :return: [open], or [open, unadjusted close] if the opens need the price column's adjustment, or [] if there are
        no such opens.
    """
    header = ["" if re.search(r"\d$", name) else name for name in header]  # "open_1" is a lag
    opens = find_columns(_OPEN, header)
    if price_column in find_columns("|".join(_NAMES), header):
        return [*opens] if len(opens) == 1 else []
    if price_column not in find_columns("|".join(PRICE_PATTERNS), header):
        return []
    if len(adjusted_opens := find_columns(f"{_ADJUSTED}{_OPEN}|{_OPEN}{_ADJUSTED}", header)) == 1:
        return [*adjusted_opens]
    closes = next(filter(None, (find_columns(pattern, header) for pattern in _NAMES)), set())
    return [*opens, *closes] if len(opens) == len(closes) == 1 else []
