"""The commands, as a user runs them."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pyrouq as uq
from pyrouq.cli import main
from pyrouq.cli.tables import hold_out

MODEL = """
import pyro, pyro.distributions as dist, torch

def prepare(table):
    return {"dose": table["dose"]}

def model(x, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    with pyro.plate("row", len(x["dose"])):
        pyro.sample("y", dist.Normal(slope * x["dose"], 1.0), obs=y)

def guide(x, y=None):
    sd = pyro.param("sd", torch.tensor(0.1), constraint=dist.constraints.positive)
    pyro.sample("slope", dist.Normal(pyro.param("loc", torch.tensor(2.0)), sd))
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": rng.normal(size=60).round(2), "plot": ["007", "012"] * 30})
    table["gain"] = (2 * table["dose"] + 0.1 * rng.normal(size=60)).round(2)
    table.to_csv("trial.csv", sep=";", decimal=",", index=False)

    def run(line, *more):
        status = main([*line.split(), *map(str, more)])
        return status, *capsys.readouterr()

    return run


def test_fit_then_predict(run, tmp_path):
    status, out, _ = run("fit trial.csv --target Gain --out out --model linear --method map")
    assert status == 0 and "12 of 60 rows were held out" in out
    assert "12 of 60 rows" in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert len(uq.load("out/fit.nc").bound.index) == 48
    (tmp_path / "new.csv").write_text("when,PLOT,dose,tag\n01/02/03,012,1,=a\n01/02/03,007,-1,b\n")
    status, out, _ = run("predict out/fit.nc new.csv --keep tag")
    result = pd.read_csv(io.StringIO(out))
    assert status == 0 and result["tag"].tolist() == ["'=a", "b"]
    assert result["mean"].tolist() == pytest.approx([2, -2], abs=0.1)
    assert {"sd", "lower", "upper", "aleatoric_var", "epistemic_var"} < set(result)
    (tmp_path / "new.csv").write_text("dose,plot\n1,007\nlots,007\n")
    status, _, err = run("predict out new.csv")
    assert status == 2 and "'lots' in line 3" in err
    assert run("predict out new.csv --out new.csv")[0] == 2


def test_labels_that_differ_in_case_stay_apart_at_prediction(run, tmp_path):
    (tmp_path / "genes.csv").write_text(
        "g,y\n" + "".join(f"AA,1.{i}\nAa,9.{i}\n" for i in range(9))
    )
    assert run("fit genes.csv --target y --out out --model linear --method map --keep-case")[0] == 0
    means = pd.read_csv(io.StringIO(run("predict out genes.csv")[1]))["mean"]
    assert means[:2].tolist() == pytest.approx([1.4, 9.4], abs=0.3)


def test_a_model_file_with_its_guide(run, tmp_path):
    (tmp_path / "line.py").write_text(MODEL)
    assert run("fit trial.csv --target gain --out out --model line.py --test trial.csv")[0] == 0
    status, _, err = run("predict out trial.csv")
    assert status == 2 and "--model" in err
    assert run("predict out trial.csv --model line.py --out p.csv")[0] == 0
    dose = pd.read_csv("trial.csv", sep=";", decimal=",")["dose"]
    np.testing.assert_allclose(pd.read_csv("p.csv")["mean"], 2 * dose, atol=0.2)


@pytest.mark.parametrize(
    "line, message",
    [
        ("fit nothing.csv --target gain --out out", "nothing.csv"),
        ("fit trial.csv --target loss --out out", "no column 'loss'"),
        ("fit trial.csv --target gain --out trial.csv", "trial.csv"),
        ("fit trial.csv --target gain --out out --model forest", "stacked-gp"),
        ("fit trial.csv --target gain --out out --method guess", "laplace"),
        ("fit trial.csv --target gain --out out --head poisson", "needs counts"),
        ("fit trial.csv --target gain --out out --head hat", "poisson"),
        ("fit word.csv --target y --out out", "line 4 has 'lost'"),
        ("fit few.csv --target y --out out", "too few"),
        ("fit trial.csv --target gain --out out --model broken.py", "NameError on line 2"),
        ("predict trial.csv trial.csv", "not a pyrouq file"),
    ],
)
def test_bad_input_exits_2_with_one_line(run, tmp_path, line, message):
    (tmp_path / "word.csv").write_text("x,y\n1,2\n2,3\nlost,4\n4,5\n5,6\n")
    (tmp_path / "few.csv").write_text("x,y\n1,2\n2,3\n")
    (tmp_path / "broken.py").write_text("\nmodel = nothing\n")
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_bad_table_is_refused_before_torch_is_loaded():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "pyrouq",
        "fit",
        "-",
        "--target=y",
        "--out=o",
    ]
    result = subprocess.run(command, input="a,b\n1,2\n", capture_output=True, text=True)
    assert result.returncode == 2 and "no column 'y'" in result.stderr
    assert " torch\n" not in result.stderr


def test_training_gets_every_label():
    table = pd.DataFrame({"kind": ["rare", *["usual"] * 19], "v": [*range(19), None]})
    for seed in range(20):
        train, held = hold_out(table, 0.5, seed)
        assert len(held) == 10 and {0, 19} <= set(train.index)


@pytest.mark.slow
@pytest.mark.parametrize(
    "file, label, number",
    [("penguins.csv", "species", "body_mass_g"), ("penguins_raw.csv", "Species", "Body Mass (g)")],
)
def test_penguins_untouched(run, data_dir, file, label, number):
    path = data_dir / "tables" / file
    table, found = pd.read_csv(path), {}
    for target in (label, number):
        assert run("fit --out out --method laplace --target", target, path)[0] == 0
        found[target] = pd.read_csv(io.StringIO(run("predict out", path)[1]))
    assert (found[label]["label"] == table[label]).mean() > 0.97
    assert (found[number]["mean"] - table[number]).std() < 0.45 * table[number].std()


@pytest.mark.slow
def test_demo(run, tmp_path):
    status, out, _ = run("demo")
    assert status == 0 and (tmp_path / "pyrouq-demo" / "demo.png").stat().st_size > 50_000
    rows = [line.split() for line in out.splitlines()]
    coverage = [float(row[3]) for row in rows if row[:1] in (["NUTS"], ["SVI"], ["Laplace"])]
    assert len(coverage) == 6 and all(0.8 < share < 0.98 for share in coverage)


@pytest.mark.slow
def test_columns_for_weights_offset_errors_and_groups_fit_as_in_python(run, tmp_path):
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"dose": rng.normal(size=40), "site": rng.choice([7, 8, 10], 40)})
    table = table.assign(n=rng.integers(1, 4, 40), known=9 * rng.normal(size=40), error=0.5)
    table["gain"] = table.dose + table.site + table.known + rng.normal(size=40)
    table.to_csv("rows.csv", index=False)
    flags = "--weights N --offset known --y-sd error --groups Site --model linear --method map"
    assert run(f"fit rows.csv --target gain --out out --test rows.csv {flags}")[0] == 0
    x = table[["dose"]].assign(site=table.site.astype(str).astype("category"))
    per_row = {"weights": table.n, "offset": table.known, "y_sd": table.error, "groups": "site"}
    fit = uq.fit(uq.BNN(hidden=()), x, table.gain, method="map", seed=0, **per_row)

    table[["dose", "site", "known", "error"]].to_csv("new.csv", index=False)
    for flag, y_sd in (("", None), ("--y-sd error --keep known", 0.5)):
        found = pd.read_csv(io.StringIO(run(f"predict out new.csv {flag}")[1]))
        expected = fit.predict(x, offset=table.known, y_sd=y_sd).to_dataframe()
        np.testing.assert_allclose(found[["mean", "sd"]], expected[["mean", "sd"]], 1e-3, 1e-3)

    fit.save("python.nc")
    assert "--offset" in run("predict python.nc new.csv")[2]
    assert run("predict python.nc new.csv --offset known")[0] == 0
    table[["dose", "site"]].to_csv("new.csv", index=False)
    assert "no column 'known'" in run("predict out new.csv")[2]


@pytest.mark.parametrize(
    ("cell", "flags", "message"),
    [
        ("", "--weights n", "in line 4"),
        ("-1", "--y-sd n", "negative in line 4"),
        ("few", "--offset n", "line 4 has 'few'"),
        ("1", "--weights m", "no column 'm'"),
        ("1", "--groups m", "no column 'm'"),
        ("1", "--offset gain", "both --offset and --target"),
        ("1", "--groups n --drop n", "both --groups and --drop"),
    ],
)
def test_a_bad_per_row_column_is_named_before_any_fit(run, tmp_path, cell, flags, message):
    lines = [f"{i},{cell if i == 2 else 1 + i},{2 * i}" for i in range(20)]
    (tmp_path / "rows.csv").write_text("\n".join(["dose,n,gain", *lines]))
    status, _, err = run(f"fit rows.csv --target gain --out out {flags}")
    assert status == 2 and message in err and not (tmp_path / "out").exists()
