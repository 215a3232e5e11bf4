"""`pyrouq predict` reads new rows as the training rows were read, and writes one for each."""

import csv
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import pyrouq as uq
from pyrouq.cli import main
from pyrouq.cli.tables import hold_out

DATES = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%d-%b-%y", "%y-%m-%d"]


class Dialect:
    """One way to write a table, chosen at random."""

    def __init__(self, rng):
        def one_of(*choices):
            return choices[rng.integers(len(choices))]

        self.delimiter, self.decimal = one_of(",", ";", "\t", "|"), one_of(".", ",")
        self.thousands = one_of("", " ", *[{".": ",", ",": "."}[self.decimal]] * 2)
        self.dates, self.empty = one_of(*DATES), one_of("", "n/a", "#N/A", "NULL")
        self.unit = one_of("{}", "{} mm", "${}", "{} €")
        self.encoding = one_of("utf-8", "utf-8-sig", "utf-16")
        self.quoting, self.title = one_of(csv.QUOTE_MINIMAL, csv.QUOTE_ALL), one_of(True, False)

    def number(self, value, decimals):
        marks = {ord(","): self.thousands, ord("."): self.decimal}
        return f"{value:,.{decimals}f}".translate(marks)

    def write(self, table, path):
        writers = {
            "name": str,
            "region": str,
            "metres": lambda v: self.number(v, 0),
            "fine": lambda v: self.number(v, 3),
            "size": lambda v: self.unit.format(self.number(v, 1)),
            "share": lambda v: self.number(100 * v, 0) + "%",
            "born": lambda v: v.strftime(self.dates),
            "y": lambda v: self.number(v, 2),
        }
        with open(path, "w", encoding=self.encoding, newline="") as file:
            writer = csv.writer(file, delimiter=self.delimiter, quoting=self.quoting)
            writer.writerows([["Survey"], []] * self.title + [list(table)])
            for row in table.to_dict("records"):
                writer.writerow(self.empty if pd.isna(v) else writers[k](v) for k, v in row.items())


def random_table(rng, n=40):
    table = pd.DataFrame(
        {
            "name": [f"{('Average', 'Total', 'ab', 'AB')[i % 4]} {i}" for i in range(n)],
            "region": rng.permutation(np.resize(["EU", "NA", "APAC"], n)),
            "metres": rng.integers(500, 90_000, n),
            "fine": rng.uniform(0.5, 9, n).round(3),
            "size": rng.uniform(-50, 3000, n).round(1),
            "share": rng.integers(0, 100, n) / 100,
            "born": pd.Timestamp("1972-01-01") + pd.to_timedelta(rng.integers(0, 16_000, n), "D"),
        }
    )
    numbers = table[["metres", "fine", "size", "share"]].assign(year=table["born"].dt.year)
    signal = ((numbers - numbers.mean()) / numbers.std()).sum(axis=1) + (table["region"] == "NA")
    table["y"] = (signal + 0.1 * rng.normal(size=n)).round(2)
    table.loc[rng.choice(n, 4, replace=False), "size"] = np.nan
    return table


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        return main(line.split()), *capsys.readouterr()

    return run


def table_of(text):
    return pd.read_csv(io.StringIO(text), keep_default_na=False, dtype={"name": str, "id": str})


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
)
def test_any_rows_in_any_dialect_are_predicted_as_from_the_dataframe(run, seed):
    rng = np.random.default_rng(seed)
    table, dialect = random_table(rng), Dialect(rng)
    dialect.write(table, "train.csv")
    status, _, err = run("fit train.csv --target y --out out --model linear --method map")
    assert status == 0, err
    fit = uq.load("out/fit.nc")
    train, x = hold_out(table, 0.2, 0)[0], table.drop(columns="y")
    learnt = fit.bound.encoder.decode(fit.bound.batch.x)
    numbers = ["metres", "fine", "size", "share"]
    np.testing.assert_allclose(learnt[numbers], train[numbers], 1e-4, 1e-3)
    assert learnt["born"].dt.round("D").tolist() == train["born"].tolist()
    assert learnt["region"].tolist() == train["region"].tolist()
    for size in (1, 1, 1, 2, 5, len(x)):
        rows = x.iloc[rng.choice(len(x), size, replace=False)]
        dialect.write(rows, "new.csv")
        status, out, err = run("predict out new.csv --keep name")
        assert status == 0, err
        assert table_of(out)["name"].tolist() == rows["name"].tolist()
        np.testing.assert_allclose(table_of(out)["mean"], fit.predict(rows).mean, atol=1e-5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A fit from Python, of y = a + 10 in North America."""
    x = pd.DataFrame({"region": ["EU", "NA"] * 10, "a": np.arange(20.0)})
    y = x["a"] + 10 * (x["region"] == "NA") + 0.01 * np.sin(99 * x["a"])
    model = uq.BNN(hidden=(), head=uq.heads.Gaussian())
    path = tmp_path_factory.mktemp("fit") / "fit.nc"
    uq.fit(model, x, y, method="map", seed=0).save(path)
    return path


def test_every_row_gets_a_line_and_kept_cells_are_as_they_were(run, saved, tmp_path):
    ids = ["ab", "AB", "NA", "", "007", "1.50", "-5", "two  spaces ", "01/02/03", "Average"]
    lines = [f"{name},NA,{i}" if name else ",," for i, name in enumerate(ids)]
    (tmp_path / "new.csv").write_text("\n".join(["id,region,a", *lines, ""]))
    status, out, err = run(f"predict {saved} new.csv --keep id")
    assert status == 0 and "first in line 5" in err
    assert table_of(out)["id"].tolist() == ids
    assert table_of(out)["mean"].drop(3).tolist() == pytest.approx(
        [10, 11, 12, *range(14, 20)], 0.02
    )


def test_a_kept_cell_starts_no_row_and_hides_no_prediction(run, saved, tmp_path):
    (tmp_path / "new.csv").write_bytes(b'id,mean,region,a\n"x\ry",70,EU,5\n')
    assert run(f"predict {saved} new.csv --keep id --keep mean --out p.csv")[0] == 0
    (row,) = pd.read_csv("p.csv").to_dict("records")
    assert (row["id"], row["kept_mean"], round(row["mean"])) == ("x\ry", 70, 5)


def test_long_identifiers_beside_a_gap_are_kept_whole(run, saved):
    table = pa.table({"id": [2**60 + 1, None], "region": ["EU", "EU"], "a": [1, 2]})
    parquet.write_table(table, "new.parquet")
    out = run(f"predict {saved} new.parquet --keep id")[1]
    assert table_of(out)["id"].tolist() == [str(2**60 + 1), ""]


def test_a_folder_that_is_not_there_is_named_before_the_fit_is_loaded(run):
    status, _, err = run("predict nothing.nc new.csv --out nowhere/p.csv")
    assert status == 2 and "nowhere does not exist" in err
