"""Opens, features and several assets, from files and DataFrames."""

import numpy as np
import pandas as pd
import pytest

from sb3_dpg.trading.assets import load_assets
from tests.trading.helpers import PRICES_DIRECTORY, make_random_prices


def load_text(text, directory, features=()):
    (directory / "prices.csv").write_text(text)
    return load_assets(directory / "prices.csv", features, True)[0]


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("Open,Close", "99,100", 99),
        ("Open,Close,Adj Close", "198,200,100", 99),
        ("open,close,adjOpen,adjClose", "7,200,99,100", 99),
        ("1. open,4. close,open_1", "99,100,7", 99),
        ("Open,Adj Close", "198,100", np.nan),
        ("Open,Close", "0,100", np.nan),
        ("Open,Close", "null,100", np.nan),
        ("Open Interest,Close", "99,100", np.nan),
    ],
)
def test_opens_have_units_of_closes(header, cells, expected, tmp_path):
    from_file = load_text(f"Date,{header}\n2025-07-01,{cells}\n", tmp_path)
    (from_frame,) = load_assets(pd.read_csv(tmp_path / "prices.csv"), (), True)
    for asset in (from_file, from_frame):
        np.testing.assert_allclose([asset.closes.item(), asset.opens.item()], [100, expected])


@pytest.mark.parametrize("name", ["yahoo_download", "yfinance_multirow", "stooq", "alpha_vantage", "investing_com"])
def test_vendor_files_have_opens(name):
    (asset,) = load_assets(PRICES_DIRECTORY / f"{name}.csv", (), True)
    assert (asset.opens / asset.closes).between(0.97, 1.03).all()


def test_features_take_latest_known_value(tmp_path):
    rows = ["16.07.2025;103;;ruhig;FALSE", "15.07.2025;;\u22121,5%;wild;TRUE", "14.07.2025;101;1.002,5;ruhig;TRUE"]
    text = "\n".join(["Datum;Kurs;Signal;Lage;Flag", *rows, "13.07.2025;100;;;TRUE\n"])
    asset = load_text(text, tmp_path, ["signal", "Lage", "Flag"])
    np.testing.assert_array_equal(asset.features[["signal", "Flag"]].T, [[np.nan, 1002.5, -0.015], [1, 1, 0]])
    assert asset.features["Lage"].tolist()[1:] == ["ruhig", "ruhig"] and asset.n_stale_rows == 1


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(["(1.5)", "2.5-", "-"], [-1.5, -2.5, -2.5]), (["Bull", "none", "bull", ""], ["bull", "none", "bull", "bull"])],
)
def test_feature_formats(cells, expected, tmp_path):
    text = "Date,Close,x\n" + "".join(f"2025-07-1{day},100,{cell}\n" for day, cell in enumerate(cells))
    assert load_text(text, tmp_path, ["x"]).features["x"].tolist() == expected


@pytest.mark.parametrize(("header", "feature"), [("SP500,signal", "signal"), ("close,close_5", "close_5")])
def test_feature_is_not_selected_as_price(header, feature, tmp_path):
    assert load_text(f"Date,{header}\n2025-07-01,100,7\n", tmp_path, [feature]).closes.item() == 100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Date,signal\n2025-07-01,7", "no column of closing prices"),
        ("Date,Close,sgnal\n2025-07-01,1,2", "'signal' matches 0 columns.*sgnal"),
        ("Date,Close,signal,signal\n2025-07-01,1,2,3", "'signal' matches 2 columns"),
        ("Date,Close,signal\n2025-07-01,1,2\n2025-07-02,1,#REF!", "line 3: .*'signal' value '#REF!'"),
        ("Date,Close,signal\n2025-07-01,1,", "'signal' has no values"),
        ("Date,Close,signal\n2025-07-01,1,1e999", "'signal' must be finite"),
        ("Date,Close,signal\n2025-07-01,1,2\n2025-07-01,1,3", "duplicate date 2025-07-01.*features"),
        ("Date,Close,Date,signal\n2025-07-01,1,2025-08-01,2", "different date columns"),
        ("Date,Open,Close,signal\n2025-07-01,4,1,2", "opens are typically 4 times 'Close'"),
        ("Date,Open,Close,signal\n2025-07-01,-1,1,2", "opens must be positive"),
    ],
)
def test_invalid_file_error_names_path_and_cause(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"prices.csv: .*{message}"):
        load_text(text, tmp_path, ["signal"])


CLOSES = {"A": make_random_prices(20), "B": make_random_prices(25, seed=1).iloc[3:]}
FRAMES = {name: series.rename_axis("Date").to_frame("Close") for name, series in CLOSES.items()}
LONG_FRAME = pd.concat(FRAMES, names=["ticker"])


@pytest.mark.parametrize(
    "prices",
    [
        CLOSES,
        pd.DataFrame(CLOSES),
        pd.concat(FRAMES, axis=1),
        pd.concat(FRAMES, axis=1).swaplevel(axis=1),
        LONG_FRAME,
        LONG_FRAME.reset_index().astype({"Date": str}).iloc[::-1],
        {name: frame.tz_localize("Asia/Tokyo") for name, frame in FRAMES.items()},
        {name: frame.to_period("D") for name, frame in FRAMES.items()},
    ],
    ids=["dict", "wide", "asset_field", "field_asset", "long", "long_text_dates", "time_zone", "periods"],
)
def test_layouts_of_several_assets(prices):
    actual = {asset.name: asset.closes.to_dict() for asset in load_assets(prices, (), True)}
    assert actual == {name: series.to_dict() for name, series in CLOSES.items()}


def test_symbol_may_have_name_of_price_column():
    frame = pd.concat({"A": FRAMES["A"], "NAV": FRAMES["B"]}, axis=1)
    for prices in (frame, frame.swaplevel(axis=1)):
        assert [asset.name for asset in load_assets(prices, (), True)] == ["A", "NAV"]


def test_files_with_same_stem_are_named_by_directory(tmp_path):
    paths = [tmp_path / name / "prices.csv" for name in FRAMES]
    for path, frame in zip(paths, FRAMES.values(), strict=True):
        path.parent.mkdir()
        frame.to_csv(path)
    assert [asset.name for asset in load_assets(paths, (), True)] == ["A/prices.csv", "B/prices.csv"]
    with pytest.raises(ValueError, match="distinct names"):
        load_assets([paths[0], paths[0]], (), True)
