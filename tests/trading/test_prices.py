"""`read_prices` on vendor files, generated format combinations and malformed input."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_dpg import read_prices
from sb3_dpg.trading.price_market import PriceMarket
from tests.trading.helpers import PRICES_DIRECTORY

EXPECTED_PRICES = pd.read_csv(PRICES_DIRECTORY / "clean.csv", index_col="date", parse_dates=True)["close"]
PRICE_COLUMNS = {"binance_klines_ms": 4}


def read_csv_text(text, directory, file_encoding="utf-8", **kwargs):
    (directory / "prices.csv").write_bytes(text.encode(file_encoding))
    return read_prices(directory / "prices.csv", **kwargs)


@pytest.mark.parametrize(
    "name", [path.stem for path in sorted(PRICES_DIRECTORY.glob("*.csv")) if "invalid" not in path.stem]
)
def test_read_prices_vendor_files(name):
    pd.testing.assert_series_equal(
        read_prices(PRICES_DIRECTORY / f"{name}.csv", PRICE_COLUMNS.get(name)), EXPECTED_PRICES
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("invalid_duplicate_dates", "line 12: duplicate date 2025-07-15"),
        ("invalid_nonpositive_price", "line 17: .*got 0 on 2025-07-23"),
        ("invalid_ambiguous_dates", "dayfirst"),
        ("invalid_no_price_column", "Date.*Volume.*set column"),
        ("binance_klines_ms", "no header.*set column"),
    ],
)
def test_read_prices_rejects_invalid_or_ambiguous_file(name, message):
    with pytest.raises(ValueError, match=message):
        read_prices(PRICES_DIRECTORY / f"{name}.csv")


def test_read_prices_arguments_resolve_ambiguity(tmp_path):
    path = PRICES_DIRECTORY / "invalid_ambiguous_dates.csv"
    assert [read_prices(path, dayfirst=dayfirst).index[0].month for dayfirst in (True, False)] == [2, 1]
    pd.testing.assert_series_equal(read_prices(PRICES_DIRECTORY / "excel_german.csv", " schlusskurs"), EXPECTED_PRICES)
    assert read_prices(PRICES_DIRECTORY / "excel_german.csv", "Stücke").iloc[0] == 1_150_000
    text = "date;close\n2025-01-02;1,287"
    assert [read_csv_text(text, tmp_path, decimal=decimal).iloc[0] for decimal in ".,"] == [1287, 1.287]


DATE_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%y", "%m/%d/%Y", "%m-%d-%y", "%y-%m-%d"),
    *("%b %d, %Y", "%d-%b-%y", "%d %B %Y", "%A, %B %d, %Y", "%d%b%Y", "%Y-%b-%d", "%a %m/%d/%Y"),
    *(
        "%Y-%m-%d 00:00:00+09:00",
        "%Y-%m-%dT23:30:00.000-0500",
        "%m/%d/%Y 4:00 PM",
        "%Y-%m-%d 16:00:00 UTC",
        "%Y%m%d160000",
        "%Y%m%d 160000",
        "%Y%m%d.0",
        "%y%m%d",
        "%d%m%y",
    ),
]
NUMBER_FORMATS = [
    lambda price: f"{price}",
    lambda price: f"${price:,.2f}",
    lambda price: f" {price:.2f} USD",
    lambda price: f"{price:,.2f}".replace(",", "'"),
    lambda price: f"{price:.2f}".replace(".", ","),
    lambda price: f"{price:,.2f} €".translate(str.maketrans(",.", ".,")),
    lambda price: f"{price:,.2f}".translate(str.maketrans(",.", "\xa0,")),
    lambda price: f"{price:.5E}",
]


@pytest.mark.slow
@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(DATE_FORMATS),
    st.sampled_from(NUMBER_FORMATS),
    st.sampled_from(",;\t|"),
    st.sampled_from(["Close", "CLOSE", "Close/Last", "adj_close", "Closing Price ($)", "PX_LAST"]),
    st.permutations(range(3)),
    st.sampled_from(["", "Price history\n\n", "Exported{0}2025-09-30\nTicker{0}FAKE\n{0}{0}\n", "sep={0}\n"]),
    st.sampled_from(["", "\n\n", "{0}{0}\nSource: a vendor, with thanks\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([1, -1]),
)
def test_read_prices_format_combinations(
    tmp_path_factory,
    date_format,
    format_price,
    delimiter,
    price_name,
    column_order,
    title,
    footer,
    encoding,
    newline,
    row_step,
):
    table = pd.DataFrame(
        {
            "Date": EXPECTED_PRICES.index.strftime(date_format),
            price_name: [*map(format_price, EXPECTED_PRICES)],
            "Volume": 20250101,
        }
    )
    text = (
        title.format(delimiter)
        + table.iloc[::row_step, column_order].to_csv(sep=delimiter, index=False)
        + footer.format(delimiter)
    )
    prices = read_csv_text(text.replace("\n", newline), tmp_path_factory.getbasetemp(), encoding)
    pd.testing.assert_series_equal(prices, EXPECTED_PRICES)


@pytest.mark.parametrize(
    ("text", "timestamps"),
    [
        ("Date,Close\n45839,1.5\n45840,2", ["2025-07-01", "2025-07-02"]),
        ("Date,Close\n2025-07-01,\uff11\uff0e5\n2025-07-02,2\nTotal,3.5", ["2025-07-01", "2025-07-02"]),
        (",Period,Close\n20000,2025-07-01,1.5\n20001,2025-07-02,2", ["2025-07-01", "2025-07-02"]),
        ("Date,Close,Adj Close (USD)\n06/2025,9,1.5\n07/2025,9,2", ["2025-06-01", "2025-07-01"]),
        (
            "Date,Volume,,Date,Close\n2025-07-01,9,,2025-08-01,1.5\n2025-07-02,9,,2025-08-04,2",
            ["2025-08-01", "2025-08-04"],
        ),
        ("<DATE>,<TIME>,<CLOSE>\n20250701,093000,1.5\n20250701,160000,2", ["2025-07-01 09:30", "2025-07-01 16:00"]),
        ("Date,Close\n2025-06-30,0.0\n2025-07-01,1.5\n2025-07-02,2", ["2025-07-01", "2025-07-02"]),
        ("Date,Close\n2025-07-02,2\n2025-07-01,1.5\n2025-06-30,0", ["2025-07-01", "2025-07-02"]),
        ("Date,Close,Adjusted Price\n2025-07-01,9,1.5\n2025-07-02,9,2", ["2025-07-01", "2025-07-02"]),
        ("Date,Close,Unadjusted Close\n2025-07-01,1.5,9\n2025-07-02,2,9", ["2025-07-01", "2025-07-02"]),
        ("Date,Close,Return,\n2025-07-01,1.5,0.1,7\n2025-07-02,2,,", ["2025-07-01", "2025-07-02"]),
        ("Date,Close\n2025-07-01,1.5,\n2025-07-02,2,", ["2025-07-01", "2025-07-02"]),
        ('Date,Close,Note\n2025-07-01,1.5,"\n2025-07-02,2,"', ["2025-07-01", "2025-07-02"]),
        ("FTSE 100, 2025-09-30\nDate,Close\n2025-07-01,1.5\n2025-07-02,2", ["2025-07-01", "2025-07-02"]),
        ("20250701 170000;1.5\n20250701 170100;2", ["2025-07-01 17:00", "2025-07-01 17:01"]),
        ("날짜,종가\n2025년 7월 1일,1.5\n2025년 7월 2일,2", ["2025-07-01", "2025-07-02"]),
        (
            "Date,Close\n2025-03-28 00:00+01:00,1.5\n2025-03-31 00:00+02:00,2\n2025-03-31 00:00+02:00,2",
            ["2025-03-28", "2025-03-31"],
        ),
        ("1751328000,1.5\n1751414400,2", ["2025-07-01", "2025-07-02"]),
        ("Date Close\n2025-07-01 1.5\n2025-07-02 2", ["2025-07-01", "2025-07-02"]),
        (",date,close\n0,2025-07-01,1.5\n1,2025-07-02,2", ["2025-07-01", "2025-07-02"]),
        ("Datum;Kurs\n1. März 2025;1,5\n2. Okt. 2025;2", ["2025-03-01", "2025-10-02"]),
        ("Month,Index\nJan 2025,1.5\nFeb 2025,2", ["2025-01-01", "2025-02-01"]),
        ("Date,Close\n13/1/62,1.5\n14/1/62,2", ["1962-01-13", "1962-01-14"]),
        ("Date,Close\n2025-07-01,1.5\n2025-07-01,1.5\nDate,Close\n2025-07-02,2", ["2025-07-01", "2025-07-02"]),
        (
            "<DATE>\t<TIME>\t<CLOSE>\n2025.07.01\t09:30\t1.5\n2025.07.01\t09:31\t2",
            ["2025-07-01 09:30", "2025-07-01 09:31"],
        ),
        ("time,close\n2025-11-02 01:00-04:00,1.5\n2025-11-02 01:00-05:00,2", ["2025-11-02 05:00", "2025-11-02 06:00"]),
    ],
)
def test_read_prices_table_layouts(text, timestamps, tmp_path):
    assert read_csv_text(text, tmp_path).to_dict() == dict(zip(pd.to_datetime(timestamps), [1.5, 2], strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row with a date"),
        ("Date,Close\n12/30/27,1\n1/3/28,1\n2/2/90,2\n3/3/25,3", "out of order"),
        ("Date,Close\n2025-09-01,1\n2025-10-01,2\n13/01/2025,3", "out of order"),
        ("Date,Close\n24-Jan-01,1\n24-Jan-02,2\n24-Jan-03,3", "first or last"),
        ("Date,Close,\n2025-01-02,1,287.41", "line 2: expected 2 cells, got 3"),
        (
            "Date,Close,Volume\n2025-01-02,1287,5\n2025-01-03,1290,5\n2025-01-06,12",
            "line 4: expected 3 cells, got 2.*truncated",
        ),
        ("Date,Close\nToday,3\n2025-01-02,1", "line 2: cannot parse 'Today,3'"),
        ("Date,Symbol,Close\n2025-01-02,A,1\n2025-01-03,B,2", "one asset.*'A' and 'B'"),
        ("Close\n1\n2", "no row with a date"),
        ("Date,Close\n2025-07-01,null", "no prices"),
        ("Date,Close\n2025-07-01,999.5\n2025-07-02,1,001.5", "line 3: expected 2 cells, got 3"),
        ("Date,Close\n2025-07-01,1.5\n2025-07-02,1.2K", "line 3: .*'1.2K'"),
        ("Date;Close\n2025-07-01;1.5\n2025-07-02;1,5", "number format of the other rows"),
        ("Date;Close\n2025-07-01;1,287\n2025-07-02;1,293", "pass decimal="),
        ("Date,Close\n2025-07-01,1\n2025-02-30,2", "'2025-02-30' is not a valid date"),
        ("Date,Close\n13/07/2025,1\n07/14/2025,2", "field order of the other rows"),
        ("Date,Close\n2025-07-01,1\n,2", "line 3: cannot parse ',2'"),
        ("Date,Close\n2025-07-01,-1", "positive"),
        ("Date,Close\n2025-07-01,101'16", "line 2: cannot parse the price"),
        ("Date,Close\n2025-07-01,1.2K\n2025-07-02,2", "line 2: cannot parse the price"),
        ('Date,Close\n"2025-07-01","101"\n"2025-07-02","10', "line 3: cannot parse the price"),
        ("Date,Close\n2025-07-01,1\n2025-07-02,0", "line 3: prices must be positive"),
        ("Date,Close\n13012025,1\n14012025,2", "line 2: '13012025' is not a valid date"),
        ("Date,Close\n2025070110,1\n2025070111,2", "line 2: .*Unix timestamp"),
        ("Date,Close\n201001,1\n201002,2", "line 2: .*YYYYMM or YYMMDD"),
        ("Date,Close\n21-01-01,1\n21-02-01,2\n21-03-01,3", "line 2: .*first or last"),
        ("Date,Close\n01/11/2024,1\n01/12/2024,2\n15/01/2024,3", "line 4: .*out of order"),
        ("Date Open Adj Close Volume\n2025-07-01 50 101 9000", "line 2: expected 5 cells, got 4"),
        ("Date,Volume,Close,Note\n2025-07-01,1,200,101,", "line 2: expected 4 cells, got 5"),
        ("Date,Open,Close\na,2025-07-01,1.5,2.5", "line 2: expected 3 cells, got 4"),
        ("2025-07-01,1\nDate,Close\n2025-07-02,2", "line 2: cannot parse 'Date,Close'"),
        ("2025-07-01;1\nDate,Close\n2025-07-02,2\n2025-07-03,3", "line 1: cannot parse"),
        ("日期,成交量\n2025-07-01,9000", "no column of closing prices"),
        ("Type,Price,\nDate,First,Final\n2025-07-01,1.5,2.5", "several columns"),
        ("Date,Close\n03-12-31,1\n04-12-31,2\n05-12-31,3", "line 2: .*first or last"),
        ("Date,AAA,BBB\n2025-07-01,1,\n2025-07-02,1,null", "several columns.*AAA.*BBB"),
        ("Date,AAA,BBB\n2025-07-01,1,2", "several columns.*AAA.*BBB"),
        ("Price,Close,Close\nTicker,AAA,BBB\nDate,,\n2025-07-01,1,2", "several columns.*Close AAA.*Close BBB"),
    ],
)
def test_read_prices_error_names_cause(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_csv_text(text, tmp_path)


ROWS = [f"2024-01-{day:02},{100 + day}.25,9000\n" for day in range(1, 9)]


@pytest.mark.parametrize("row_index", [4, 8], ids=["between_rows", "after_rows"])
@pytest.mark.parametrize(
    "line",
    [
        *("2024-01-09;109;9000", '"2024-01-09,109,9000"', "2024-01-09 109 9000", "AAA,2024-01-09,109,9000"),
        *("2024-01-09,10", "2024-0", "2024-01-09,1,109,9000", "2024-01-O9,109,9000", ",109,9000"),
    ],
)
def test_read_prices_reports_line_of_malformed_row(line, row_index, tmp_path):
    text = "".join(["Date,Close,Volume\n\n", *ROWS[:row_index], line + "\n", *ROWS[row_index:]])
    with pytest.raises(ValueError, match=f"line {row_index + 3}: "):
        read_csv_text(text, tmp_path)


@pytest.mark.parametrize("line", ["Date,Volume,Close\n", "Trading was halted\n"])
def test_read_prices_accepts_text_only_outside_table(line, tmp_path):
    assert len(read_csv_text("".join(["Date,Close,Volume\n", *ROWS, line]), tmp_path)) == 8
    with pytest.raises(ValueError, match="line 6: "):
        read_csv_text("".join(["Date,Close,Volume\n", *ROWS[:4], line, *ROWS[4:]]), tmp_path)


def test_read_prices_rejects_truncated_last_price(tmp_path):
    text = "Date,Close\n" + "".join(ROWS).replace(",9000", "")
    assert read_csv_text(text[:-1], tmp_path).iloc[-1] == 108.25
    with pytest.raises(ValueError, match="line 9: the price '10' may be truncated"):
        read_csv_text(text[:-5], tmp_path)


def test_read_prices_two_digit_year_first_within_one_month(tmp_path):
    dates = pd.bdate_range("2021-03-10", periods=8)
    prices = read_csv_text("Date,Close\n" + "".join(dates.strftime("%y%m%d,1.5\n")), tmp_path)
    assert list(prices.index) == list(dates)


@pytest.mark.parametrize(
    "name", ["收盘", "收盤價(元)", "終値", "종가", "Закрытие", "الإغلاق", "Clôture", "KAPANIŞ", "Slotkoers", "ราคาปิด"]
)
def test_read_prices_close_in_other_languages(name, tmp_path):
    assert read_csv_text(f"x,a,{name},b\n2025-07-01,9,1.5,9\n", tmp_path).tolist() == [1.5]


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1252", "Último"), ("cp1252", "Clôture"), ("utf-16", "종가"), ("utf-8", "Clôture")]
)
@pytest.mark.parametrize("title", ["", "```\n", "# Export\n"])
def test_read_prices_default_encodings(encoding, name, title, tmp_path):
    assert read_csv_text(f"{title}Date,a,{name}\n2025-07-01,9,1.5\n", tmp_path, encoding).tolist() == [1.5]


@pytest.mark.parametrize(
    ("encoding", "name", "price"), [("gbk", "收盘", "1.5"), ("cp1251", "Закрытие", "1.5"), ("shift_jis", "終値", "1.5")]
)
def test_read_prices_other_encodings_require_argument(encoding, name, price, tmp_path):
    text = f"Date,a,{name}\n2025-07-01,9,{price}\n"
    with pytest.raises(ValueError, match=r"pass (its )?encoding"):
        read_csv_text(text, tmp_path, encoding)
    assert read_csv_text(text, tmp_path, encoding, encoding=encoding).tolist() == [1.5]


def test_read_prices_distinguishes_windows_1252_from_shift_jis(tmp_path):
    assert read_csv_text("Date,Close\n2025-07-01,£1.5\n", tmp_path, "cp1252").tolist() == [1.5]
    assert read_csv_text("Date,a,終値\n2025-07-01,9,1.5\n", tmp_path, "shift_jis", column="終値").tolist() == [1.5]


def test_price_market_passes_encoding(tmp_path):
    table = pd.DataFrame({"开盘": EXPECTED_PRICES + 1, "收盘": EXPECTED_PRICES})
    table.to_csv(tmp_path / "prices.csv", encoding="gbk")
    market = PriceMarket(tmp_path / "prices.csv", horizons=[1], encoding="gbk")
    pd.testing.assert_series_equal(market.prices, EXPECTED_PRICES)


def test_read_prices_memory_is_linear_in_file_size(tmp_path):
    text = "date,close\n" + "".join(f"{1_500_000_000 + 60 * i},{100 + i}\n" for i in range(5000)) + "note" + "," * 9000
    tracemalloc.start()
    try:
        assert len(read_csv_text(text, tmp_path)) == 5000
        assert tracemalloc.get_traced_memory()[1] < 50 * len(text)
    finally:
        tracemalloc.stop()


def test_read_prices_long_intraday_file(tmp_path):
    prices = pd.Series(
        np.linspace(1, 2000, 20_000).round(3),
        pd.date_range("2020-01-01", periods=20_000, freq="min", name="date"),
        name="close",
    )
    pd.testing.assert_series_equal(read_csv_text(prices.to_csv(), tmp_path), prices, check_freq=False)
