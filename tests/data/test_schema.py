"""New rows are read by the training rows' schema, and what contradicts it is refused."""

import numpy as np
import pandas as pd
import pytest

from pyrouq.data.reader import Options, read_table
from pyrouq.data.schema import Schema
from pyrouq.errors import InputError, UQWarning
from tests.data.test_reader import workbook

T = pd.Timestamp
BIRTHS = ["1940-01-15", "1994-02-20"]
PARIS = ["2024-01-01 08:00+01:00", "2024-01-09 08:00+01:00"]


@pytest.fixture
def read(tmp_path):
    def read(cells, schema=None, targets=(), **options):
        path = tmp_path / "table"
        lines = (
            cells if isinstance(cells, bytes) else "\n".join(["a\tk", *(f"{c}\t1" for c in cells)])
        )
        path.write_bytes(lines if isinstance(lines, bytes) else lines.encode())
        new = {"schema": schema, "every_row": schema is not None, "targets": targets}
        return read_table(path, Options(**options), needed=["a"], **new)

    return read


@pytest.mark.parametrize(
    ("training", "cell", "value"),
    [
        (["1.234.500", "900"], "12.500", 12_500),
        (["1,5", "20,25"], "12,500", 12.5),
        (["1,234.5", "90,000"], "12,500", 12_500),
        (["1,5", "20,25"], "2.5", 2.5),
        (["5%", "40%"], "12", 0.12),
        (["0.05", "0.4"], "12%", 0.12),
        (["5 mm", "40 mm"], "12", 12),
        (["5", "400"], "007", 7),
        (["007", "012"], "120", "120"),
        (["A", "B"], "01/02/03", "01/02/03"),
        (["EU", "NA"], "NA", "NA"),
        (["Lyon", "Lyon", "lyon"], "lyon", "Lyon"),
        (["25/03/2024", "01/04/2024"], "01/02/2024", T("2024-02-01")),
        (["03/25/2024", "04/01/2024"], "01/02/24", T("2024-01-02")),
        (["99-03-25", "04-01-02"], "01-02-03", T("2001-02-03")),
        (BIRTHS, "25/03/55", T("1955-03-25")),
        (BIRTHS, "25-Mar-55", T("1955-03-25")),
        (PARIS, "2024-01-05 10:00", T("2024-01-05 09:00Z")),
    ],
)
def test_training_settles_a_cell(read, training, cell, value):
    assert read([cell], read(training).schema).values["a"].item() == value


@pytest.mark.parametrize(
    ("training", "cell", "cause"),
    [
        (["5 mm", "40 mm"], "2 cm", "in mm"),
        (["$5", "$40"], "€12", r"in \$"),
        (["5 mm", "40 mm"], "12%", "in mm"),
        (["5%", "40%"], "0.3", "hundredths"),
        (["5", "40"], "12%", "hundredths"),
        (["1,5", "20,25"], "12.500", "--decimal"),
        (["5", "40"], "2024-01-01", "had numbers"),
        (BIRTHS, "45376", "spreadsheet"),
        (["25/03/2024"], "03/25/2024", "the day first"),
        (["1910-01-01", "2020-01-01"], "25-Mar-15", "1915 or in 2015"),
        (BIRTHS, "25-03-24", "year first or last"),
        (BIRTHS, "1950-01-01 10:00Z", "had no zone"),
        ([*PARIS, "2024-07-01 08:00+02:00"], "2024-01-05 10:00", "had several"),
    ],
)
def test_what_contradicts_training_is_refused_by_its_line(read, training, cell, cause):
    with pytest.raises(InputError, match=rf"(?=.*line 2)(?=.*'a')(?=.*{cause})"):
        read([cell], read(training).schema)


def test_a_workbook_stores_a_percentage_as_a_fraction(read):
    new = workbook(rows=[["a", "k"], [0.12, 1], [], [0.3, 1]])
    found = read(new, read(["5%", "40%"]).schema).values["a"]
    np.testing.assert_array_equal(found, [0.12, np.nan, 0.3])


def test_a_single_column_keeps_its_commas_and_its_empty_lines(read):
    found = read(b"a\n2,5 mm\n\n1.234,5 mm\n\n", read(["1,5 mm", "900 mm"]).schema).values["a"]
    np.testing.assert_array_equal(found, [2.5, np.nan, 1234.5])


def test_whole_numbers_are_floats_where_training_had_floats(read):
    assert read(["2"], read(["1.5", "3"]).schema).values["a"].dtype == np.float64


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["$5", "€4", "$3"], "line 3 has '€4'"),
        (["24-03-25", "24-04-02", "24-04-17"], "year first or last"),
        (["2024-01-01 10:00Z", "2024-01-02 10:00"], "none in '2024-01-02 10:00' in line 3"),
    ],
)
def test_a_training_column_with_two_readings_is_refused(read, cells, cause):
    with pytest.raises(InputError, match=cause):
        read(cells)


def test_births_with_two_digit_years_stay_in_order(read):
    with pytest.warns(UQWarning, match="1940 to 2003"):
        born = read([f"25/03/{year % 100:02}" for year in range(1940, 2004, 3)]).values["a"]
    assert born.dt.year.tolist() == list(range(1940, 2004, 3))


def test_a_class_called_na(read):
    assert read(["EU", "NA"], targets=["a"]).values["a"].tolist() == ["EU", "NA"]
    assert read(["Mg", "Na"], targets=["a"]).values["a"].tolist() == ["Mg", "Na"]
    assert read(["Europe", "NA"], na="label").values["a"].tolist() == ["Europe", "NA"]
    assert read(["EU", "NA"], na="empty").values["a"].isna().tolist() == [False, True]
    with pytest.warns(UQWarning, match="line 3 has 'NA'.*--na label"):
        read(["Europe", "NA"], targets=["a"])


def test_times_with_no_zone_are_in_the_training_zone():
    times = pd.date_range("2024-01-01", periods=3, tz="America/Los_Angeles")
    schema = Schema.learn(pd.DataFrame({"t": times}))
    for summer in (T("2024-07-01 10:00"), "2024-07-01 10:00", T("2024-07-01 19:00+02:00")):
        found = schema.conform(pd.DataFrame({"t": [summer, None]}))["t"]
        assert found[0] == T("2024-07-01 17:00Z") and pd.isna(found[1])
    with pytest.raises(InputError, match=r"row 0.*skipped or showed twice"):
        schema.conform(pd.DataFrame({"t": [T("2024-11-03 01:30")]}))


def test_numbered_columns_are_matched_by_label():
    x = pd.DataFrame([[10, 11, 12]])
    for order in ([1, 0, 2], [2, 0]):
        assert list(Schema.learn(x[order]).conform(x)) == order
    assert list(Schema.learn({"t": x}).conform({"t": x[[2, 1, 0]]})["t"]) == [0, 1, 2]
    with pytest.warns(UQWarning, match="matched by position"):
        Schema.learn(x[[1, 2]]).conform(x[[0, 1]])


def test_a_table_with_a_column_for_each_target_is_matched_by_label():
    y = pd.DataFrame({"height": [1.0], "weight": [2.0]})
    schema, swapped = Schema.learn(np.zeros(1), y), y[["weight", "height"]]
    assert list(schema.per_row({"offset": swapped})["offset"]) == ["height", "weight"]
    assert schema.per_row({"y_sd": y.add_suffix("_sd")})["y_sd"].values.tolist() == [[1, 2]]
    with pytest.raises(InputError, match="targets' names"):
        schema.per_row({"y_sd": swapped.add_suffix("_sd")})


@pytest.mark.parametrize(
    ("training", "cell", "day"),
    [
        (["03/25/2024", "04/01/2024"], "01.02.2024", "2024-01-02"),
        (["25-03-2024", "01-04-2024"], "24-03-25", "2025-03-24"),
        (["99-03-25", "04-01-02"], "02/03/01", "2002-03-01"),
    ],
)
def test_the_training_order_is_in_doubt_for_dates_of_another_form(read, training, cell, day):
    with pytest.warns(UQWarning, match="not written as the training dates"):
        assert read([cell], read(training).schema).values["a"].item() == T(day)
    with pytest.warns(UQWarning, match="not written as the training dates"):
        Schema.learn(pd.DataFrame({"a": training})).conform(pd.DataFrame({"a": [cell]}))


@pytest.mark.filterwarnings("error")
def test_dates_of_another_form_may_show_their_order_or_be_given_one(read):
    schema = read(["25/03/2024", "01/04/2024"]).schema
    assert read(["26.02.2024"], schema).values["a"].item() == T("2024-02-26")
    assert read(["01.02.2024"], schema, dates="mdy").values["a"].item() == T("2024-01-02")


@pytest.mark.parametrize(
    ("training", "cell"), [(["5", "400"], "10²"), (["$5 M", "$40 M"], "€5 M"), (["$5"], "￥5")]
)
def test_no_power_or_currency_is_dropped_from_a_number(read, training, cell):
    with pytest.raises(InputError, match=cell):
        read([cell], read(training).schema)


def test_a_full_width_percent_sign_is_one(read):
    assert read(["１２％", "5％"]).values["a"].tolist() == [0.12, 0.05]


def test_a_row_is_not_taken_for_the_header_or_a_fence(read):
    schema = read(["a", "b"]).schema
    assert read(b"a\nb\na\nb\n", schema).values["a"].tolist() == ["b", "a", "b"]
    assert read(b"```\nnote,a\n```x,b\ny,a\n```\n", schema).values["a"].tolist() == ["b", "a"]


def test_arrow_times_with_no_zone_are_read_in_the_training_zone():
    times = pd.DataFrame({"a": pd.date_range("2024-03-01", periods=3, tz="Asia/Tokyo")})
    new = times["a"].dt.tz_localize(None).astype("timestamp[s][pyarrow]").to_frame()
    assert Schema.learn(times).conform(new)["a"].tolist() == times["a"].tolist()
