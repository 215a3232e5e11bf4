"""Predictors of every kind reach the model with their values intact."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrouq.data.batch import Batch
from pyrouq.data.encoder import Encoder, encoded_sd
from pyrouq.data.limits import require_room_for_draws
from pyrouq.data.rows import training_rows, with_per_row
from pyrouq.data.tensors import plain_tensors
from pyrouq.errors import InputError, UQWarning, listening

F32, F64 = torch.float32, torch.float64
TABLE = pd.DataFrame(
    {
        "dose": [1.0, 2.0, None, 9.0],
        "site": ["a", "b", "c", "a"],
        "ok": pd.array([True, False, True, True], "boolean"),
        "day": pd.date_range("2020-01-01", periods=4, tz="UTC"),
    },
    index=[7, 5, 3, 1],
)


def encoded(x, **options):
    return Encoder.learn(x, **options)(x, F64)


def test_a_table_becomes_these_features():
    encoder = Encoder.learn(TABLE, standardize=False)
    assert encoder.names == (
        "dose",
        "dose is missing",
        "site=a",
        "site=b",
        "site=c",
        "ok=True",
        "day",
    )
    assert encoder.sources == ("dose", "dose", "site", "site", "site", "ok", "day")
    assert encoder(TABLE, F64)[2].tolist() == [2, 1, 0, 0, 1, 1, 18264]


def test_columns_are_matched_by_name():
    encoder = Encoder.learn(TABLE)
    other = TABLE.iloc[::-1, ::-1].rename(columns={"dose": " Dose"}).assign(extra="?")
    other = other.assign(site=other["site"].str.upper(), day=other["day"].dt.strftime("%d %b %Y"))
    assert torch.equal(encoder(other, F64), encoder(TABLE, F64).flip(0))
    with pytest.raises(InputError, match="no column 'site'"):
        encoder(TABLE.drop(columns="site"), F64)


def test_what_training_never_saw_is_named():
    encoder = Encoder.learn(TABLE)
    with pytest.warns(UQWarning, match="'site' has 'z', first in row 5"):
        features = encoder(TABLE.replace({"site": {"b": "z"}}), F64)
    assert features[1, 2:5].tolist() == [0, 0, 0]
    with pytest.warns(UQWarning, match="'ok' has 4 empty cells.*none in training"):
        encoder(TABLE.assign(ok=None), F64)


cells = {
    "float64": st.floats(-1e6, 1e6),
    "Int64": st.integers(-(10**6), 10**6),
    "boolean": st.booleans(),
    "category": st.sampled_from(["a", "b", "c d"]),
    "datetime64[s]": st.dates(*(pd.Timestamp(y).date() for y in ("1900", "2100"))),
}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data(), st.integers(1, 6), st.booleans())
def test_any_table_survives_encoding_and_decoding(data, n, standardize):
    def column(dtype):
        rest = st.lists(st.none() | cells[dtype], min_size=n, max_size=n)
        return pd.Series([data.draw(cells[dtype]), *data.draw(rest)], dtype=dtype)

    table = pd.DataFrame({dtype: column(dtype) for dtype in cells})
    encoder = Encoder.learn(table, standardize=standardize)
    features = encoder(table[data.draw(st.permutations(list(cells)))], F64)
    assert features.isfinite().all()
    back = encoder.decode(features)
    assert back.isna().equals(table.isna())
    for name, values in table.items():
        wanted = values.dropna().tolist()
        wanted = pytest.approx(wanted, abs=1e-6) if name in ("float64", "Int64") else wanted
        assert back[name].dropna().tolist() == wanted


def test_every_container_gives_the_same_matrix():
    array = np.random.default_rng(0).normal(size=(6, 2))
    frame = pd.DataFrame(array, columns=["a", "b"])
    wanted = torch.tensor((array - array.mean(0)) / array.std(0))
    for x in (
        *(
            array,
            array.tolist(),
            array[::-1].copy()[::-1],
            array.astype(">f8"),
            array.astype(object),
        ),
        *(
            torch.tensor(array, requires_grad=True),
            frame,
            frame.convert_dtypes(),
            frame.astype(str),
        ),
        *(frame.to_xarray(), xr.DataArray(frame), frame.to_dict("list"), frame.to_records(False)),
    ):
        torch.testing.assert_close(encoded(x), wanted)


def test_timestamps_keep_their_digits_and_constants_do_no_harm():
    x = np.column_stack([1.7e9 + np.arange(1000), np.full(1000, 0.1), 1e200 * np.arange(1000)])
    features = Encoder.learn(x)(x, F32)
    assert len(features[:, 0].unique()) == 1000
    assert features[:, 1].abs().max() < 1e-12
    torch.testing.assert_close(features[:, 2], features[:, 0])


def test_identifiers_and_free_text_are_left_out(data_dir):
    table = pd.read_csv(data_dir / "tables" / "penguins_raw.csv")
    with listening((heard := []).append):
        encoder = Encoder.learn(table)
    left_out = {"Sample Number", "Individual ID", "Comments"}
    assert set(table) - set(encoder.sources) == left_out
    assert all(any(f"{name!r} is left out" in text for text in heard) for name in left_out)
    assert encoder.sources.count("Date Egg") == 1


@pytest.mark.parametrize(
    "x, message",
    [
        (np.array([[1.0, 2.0], [3.0, np.nan]]), "nan in row 1, column 1"),
        (pd.DataFrame({"a": [1.0, np.inf]}, index=["p", "q"]), "'a' has inf in row 'q'"),
        (pd.DataFrame({"a": ["1.5", "2", "oops", "4"]}), "row 2 has 'oops'"),
        (pd.DataFrame({"a": [[1], [2]]}), "one real number"),
        (pd.DataFrame({"a": pd.Categorical(range(1001))}), "1,001 categories"),
        (pd.DataFrame({"id": range(9)}), "no column to predict from"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "more than one column"),
        (np.zeros((0, 2)), "no rows"),
        ([[1, 2], [3]], "different lengths"),
        (np.array([1j, 2]), "real numbers"),
    ],
)
def test_bad_predictors_are_named(x, message):
    with pytest.raises(InputError, match=message):
        encoded(x)


def test_the_wrong_width_is_refused():
    with pytest.raises(InputError, match=r"2 columns.*shape \(1, 2\)"):
        Encoder.learn(np.eye(2))([1.0, 2.0], F64)


def test_a_net_gets_its_structure_and_its_integers():
    torch.manual_seed(0)
    images = torch.rand(5, 3, 2, 2) * torch.tensor([1.0, 10, 100]).reshape(3, 1, 1)
    x = {
        "images": images,
        "graph": (torch.tensor([[0, 1], [1, 2]]), torch.rand(2), torch.rand(5, 5)),
    }
    out = encoded(x, tabular=False)
    torch.testing.assert_close(out["images"].std((0, 2, 3), correction=0), torch.ones(3).double())
    assert out["graph"][0].dtype == torch.int64
    assert all(torch.equal(a, b.to(a)) for a, b in zip(out["graph"], x["graph"], strict=True))
    assert training_rows(x, np.ones(5))[0] is x


def test_rows_with_no_target_go_with_all_that_is_theirs():
    y = pd.Series(["u", None, " ", "v"], TABLE.index)
    with listening((heard := []).append):
        x, y, per_row = training_rows(TABLE, y, weights=[1, 2, 3, 4], y_sd=None)
    assert (x.index.tolist(), y.tolist(), per_row["weights"].tolist()) == (
        [7, 1],
        ["u", "v"],
        [1, 4],
    )
    assert heard == ["Dropped 2 rows of 4 with no target."]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: training_rows(np.ones((3, 2)), np.ones(4)), "x has 3 rows and y has 4"),
        (lambda: training_rows([], []), "no rows"),
        (lambda: training_rows(TABLE, TABLE["ok"].sort_index()), "different orders"),
        (lambda: with_per_row(Batch(torch.ones(2)), F64, weights=[1, -1]), "-1.0 in row 1"),
        (lambda: with_per_row(Batch(torch.ones(2)), F64, weights=[0, 0]), "zero in every row"),
        (lambda: with_per_row(Batch(torch.ones(2)), F64, y_sd=[1.0]), "each of 2 rows"),
        (lambda: plain_tensors({"a": ([1.0, np.nan],)}, F64), r"x\['a'\]\[0\] is nan in row 1"),
        (lambda: plain_tensors(TABLE[["site"]], F64), "'a' in row 7, column 'site'"),
        (lambda: plain_tensors([1e60], F32), "too large"),
        (lambda: plain_tensors([], F32), "no rows"),
        (lambda: require_room_for_draws(4000, 10**6), "at most 1,000 draws"),
    ],
)
def test_bad_rows_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_handwritten_model_gets_the_users_units():
    x = plain_tensors({"n": 3, "g": pd.Series([2, 0], dtype="Int8"), "v": ([1.5], None)}, F32)
    assert (x["n"], x["g"].tolist(), x["v"][0].item(), x["v"][1]) == (3, [2, 0], 1.5, None)
    assert (x["g"].dtype, x["v"][0].dtype) == (torch.int64, F32)


@pytest.mark.parametrize("standardize", [True, False])
def test_codes_stand_for_the_features_of_many_levels(standardize):
    x = pd.DataFrame({"shop": [f"s{i % 40}" for i in range(200)], "a": np.arange(200.0)})
    x.loc[3, "shop"] = None
    dense = Encoder.learn(x, standardize=standardize)
    coded = dense.with_codes()
    new = x[:6].copy()
    new.loc[1, "shop"] = "unheard of"
    with pytest.warns(UQWarning, match="never saw"):
        features, codes = dense(new, torch.float64), coded(new, torch.float64)
    assert codes.shape == (6, 3) and torch.allclose(coded.expand(codes), features)
    pd.testing.assert_frame_equal(
        coded.decode(coded(x, torch.float64)), dense.decode(dense(x, torch.float64))
    )
    assert torch.equal(
        encoded_sd(coded, codes, {"a": 2.0})[:, -1], encoded_sd(dense, features, {"a": 2.0})[:, -1]
    )
