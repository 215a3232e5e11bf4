"""Files as people save them give the clean file's table, or a message that names the cause."""

import csv
import datetime
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrouq.cli.tables import write_csv
from pyrouq.data.reader import Options, read_table
from pyrouq.errors import InputError, UQWarning, listening

CLEAN = "site,rain,plants\nMálaga,412.5,1250\nLyon,-0.75,980\nLyon,,12040\n"
EXPECTED = [["Málaga", 412.5, 1250], ["Lyon", -0.75, 980], ["Lyon", None, 12040]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def rows(table):
    return [[None if pd.isna(v) else v for v in row] for row in table.astype(object).to_numpy()]


@pytest.fixture
def read(tmp_path):
    def read(content, needed=(), only_needed=False, **options):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, Options(**options), needed=needed, only_needed=only_needed).values

    return read


def workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        for row in cells:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


SAME = {
    "clean": CLEAN,
    "semicolons": EUROPEAN,
    "thousands": EUROPEAN.replace("1250", "1.250").replace("12040", "12.040"),
    "quoted thousands": CLEAN.replace("1250", '"1,250"').replace("12040", "12\u202f040"),
    "tabs": CLEAN.replace(",", "\t"),
    "hint": "sep=;\n" + EUROPEAN,
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "bare utf-16": CLEAN.encode("utf-16-le"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "decomposed": CLEAN.replace("á", "a\u0301"),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": "Field trial,,\nExported,2024-05-01,\n\n" + CLEAN,
    "comment": "# site, rain in mm, plants counted\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n,,\n\n"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "footer": CLEAN + "Total,411.75,14270\n\nSource: the farm\n",
    "header twice": CLEAN.replace("980\n", "980\nsite,rain,plants\n"),
    "spaces": CLEAN.replace(",", " , "),
    "case": CLEAN.replace("Lyon,,", "lyon,,"),
    "accounting": CLEAN.replace("-0.75", "($0.75)"),
    "minus": CLEAN.replace("-", "−"),
    "units": CLEAN.replace("412.5", "412.5 mm").replace("0.75", "0.75 mm"),
    **{f"empty as {na}": CLEAN.replace(",,", f",{na},") for na in ("NA", "#N/A", "-", "None", "?")},
    "xlsx": workbook(
        notes=[["Read me"]], data=[["Trial"], [], ["site", "rain", "plants"], *EXPECTED]
    ),
    "parquet": pd.DataFrame(EXPECTED, columns=["site", "rain", "plants"]).to_parquet(),
}


@pytest.mark.parametrize("name", SAME)
def test_ordinary_variants_give_the_clean_table(read, name):
    table = read(SAME[name])
    assert list(table.columns) == ["site", "rain", "plants"]
    assert rows(table) == EXPECTED


@pytest.mark.parametrize(
    "content, message",
    [
        ("a;b\n1.234;2\n5.678;3\n", r"'a' is ambiguous: line 2 has '1.234'.*--decimal"),
        ('a,b\n"1,234",2\n', "ambiguous.*--decimal"),
        ("a;b\n1,5;2\n2.5;3\n2,5;3\n", "line 3 has '2.5'"),
        ("a,b\n5%,1\n6%,1\n0.07,1\n", "percentages.*line 4"),
        ("a,b\n01/02/2024,1\n03/04/2024,2\n", "'01/02/2024' in line 2.*--dates"),
        ("a,b\n25/02/2024,1\n02/26/2024,2\n", "day first.*month first"),
        ("a,b\n2024-02-30,1\n2024-01-01,2\n", "line 2 has '2024-02-30'"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "Line 3 has 3 cells"),
        ('a,b\nx,1\n"y,2\nz,3\n', "Line 3 opens a quote"),
        ("1.5,2\n3,4\n", "no header"),
        ("a,a\n1,2\n", "more than one column named 'a'"),
        ("a,b\n", "no rows"),
        ("", "empty"),
        (b"PK\x03\x04junk", "no readable xlsx"),
        (b"PAR1junk", "no readable Parquet"),
        (workbook(p=[["a", "b"], [1, 2]], q=[["a", "b"], [3, 4]]), "'p', 'q'.*--sheet"),
        (workbook(p=[["a", "b"], [1, "=A2*2"]]), "Row 2 has a formula"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_broken_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("n", [2, 100])
@pytest.mark.parametrize("label", ["Málaga", "é", "x€", "°C", "Ñ", "ÉÉ"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_every_accepted_encoding_is_told_apart(read, encoding, label, n):
    for labels in ([label] * n, ["Lyon"] * n + [label]):
        text = "site;rain\n" + "".join(f"{name};{i}.5\n" for i, name in enumerate(labels))
        with listening((heard := []).append):
            assert read(text.encode(encoding))["site"].tolist() == labels
        assert any("Windows-1252" in message for message in heard) == (encoding == "cp1252")


def test_a_stray_byte_spoils_one_character_and_a_cut_off_file_is_refused(read):
    assert read(b"site,b\nx\x80,1\ny\x81,22\n")["site"].tolist() == ["x€", "y\ufffd"]
    with pytest.raises(InputError, match="--encoding"):
        read(CLEAN.encode("utf-16")[:-1])


def test_options_settle_ambiguities(read):
    assert rows(read("a;b\n1.234;2\n", decimal=",")) == [[1234, 2]]
    assert read("a,b\n01/02/24,1\n", dates="dmy")["a"].item() == pd.Timestamp("2024-02-01")
    assert read("a,b\n01/02/24,1\n", dates="mdy")["a"].item() == pd.Timestamp("2024-01-02")
    assert list(read("2020,2021\n1,2\n", header=1)) == ["2020", "2021"]
    assert read("g,b\nAa,1\nAA,2\n", keep_case=True)["g"].tolist() == ["Aa", "AA"]
    assert read("g,b\nДа,1\n".encode("cp1251"), encoding="cp1251")["g"].item() == "Да"
    assert rows(read(workbook(p=[["a", "b"], [1, 2]], q=[["a"], [3.125]]), sheet="Q")) == [[3.125]]


def test_small_cases(read):
    assert rows(read('a,b\n5,"one, two\nthree, four"\n')) == [[5, "one, two three, four"]]
    assert read("pooling,v\nmax,1\nmean,2\n")["v"].tolist() == [1, 2]
    assert rows(read("dose\n1,5\n2,25\n")) == [[1.5], [2.25]]
    assert rows(read("zip,b\n02134,5%\n10001,12.5%\n")) == [["02134", 0.05], ["10001", 0.125]]
    assert rows(read("a b\n 1.5   2\n3 4\n")) == [[1.5, 2], [3, 4]]
    assert rows(read("sign,roof\n+,None\n-,tile\n")) == [["+", "None"], ["-", "tile"]]
    assert list(read(",a\n0,1.5\n1,2.5\n")) == ["Unnamed: 0", "a"]
    assert rows(read("a,B \n01/02/2024,2\n", needed=["b"], only_needed=True)) == [[2]]


def test_guesses_are_mentioned(read):
    with listening((heard := []).append):
        read(("Title\n" + SAME["case"] + "Total,1,2\n").encode("cp1252"))
    for word in ("Windows-1252", "line 2", "footer", "'lyon' is read as 'Lyon'"):
        assert any(word in message for message in heard)
    with pytest.warns(UQWarning, match="Line 3 has 1 cells"):
        read("a,b,c\n1,2,3\n4\n5,6,7\n")


words = st.text("abcéxyz ,;\"'", min_size=1, max_size=6).map(lambda s: " ".join(f"q{s}q".split()))
records = st.tuples(
    words,
    st.none() | st.floats(allow_nan=False, allow_infinity=False),
    st.integers(-(10**12), 10**12),
    st.dates(datetime.date(1970, 1, 1), datetime.date(2035, 1, 1)),
)
DATES = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y"]


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    st.lists(records, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(".,"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(DATES),
    st.sampled_from(["", "NA", "n/a", "NULL"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
def test_any_table_survives_any_dialect(
    tmp_path_factory, body, delimiter, decimal, encoding, dates, na, quoting, title
):
    body = [*body, ("last", 0.25, 1, datetime.date(2024, 1, 25))]  # It leaves nothing ambiguous.
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, quoting=quoting)
    writer.writerows([["Results"], []] * title + [["name", "value", "count", "day"]])
    for name, value, count, day in body:
        text = na if value is None else repr(value).replace(".", decimal)
        writer.writerow([name, text, count, day.strftime(dates)])
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    path.write_bytes(out.getvalue().encode(encoding))
    assert rows(read_table(path).values) == [[*row[:3], pd.Timestamp(row[3])] for row in body]


def test_text_stays_text_in_a_spreadsheet_and_reads_back(tmp_path):
    table = pd.DataFrame({"=name": ["=1+1", "@sum", "é"], "mean": [-1.5, 2.0, np.nan]})
    write_csv(table, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text(
        "utf-8"
    ) == "\ufeff'=name,mean\n'=1+1,-1.5\n'@sum,2.0\né,\n"
    assert read_table(tmp_path / "out.csv").values["=name"].tolist() == table["=name"].tolist()
