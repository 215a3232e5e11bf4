import base64
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import pyrouq as uq
from benchmarks.check_power import ClosedForm, fit, linear, linear_data
from pyrouq.reporting import page as markup


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    return linear_data(rng, 200), linear_data(rng, 200)


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(markup, "_picture", lambda *_: "")


def test_verdicts(rows, no_pictures):
    (x, y), held = rows
    good = fit(x, y, ClosedForm(draws=100))

    def verdict(fitted, data=held):
        return uq.report(fitted, *data).verdict

    def changed(**values):
        return replace(good, draws=replace(good.draws, samples={**good.draws.samples, **values}))

    var, w = good.draws.samples["var"], good.draws.samples["w"]
    assert "is calibrated, and better than a baseline" in verdict(good)
    assert "miscalibrated" in verdict(changed(var=var / 4))
    assert "calibrated, but no better than" in verdict(changed(var=0 * var + 2.25, w=0 * w))
    assert "training rows" in verdict(good, (x, y))
    assert "too few" in verdict(good, (held[0][:12], held[1][:12]))
    stuck = fit(x, y, uq.NUTS(2, 20, 10, max_tree_depth=1))
    assert "Do not rely on this fit yet" in verdict(stuck)


def test_names_stay_text_and_nothing_is_fetched(rows, tmp_path):
    x, y = (np.concatenate(parts) for parts in zip(*rows, strict=True))
    table, target = pd.DataFrame(x, columns=["<script>", "$x_1"]), pd.Series(y, name="$a$ & <b>")
    model = uq.BNN(hidden=[], head=uq.heads.Gaussian())
    fitted = uq.fit(model, table[:200], target[:200], method=uq.MAP(steps=100), seed=0)
    report = uq.report(fitted, table[200:], target[200:], tmp_path / "r.html", notes=["<i>held"])
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page == report.html and "$a$ &amp; &lt;b&gt;" in page and "&lt;i&gt;held" in page
    assert "<script" not in page + report._repr_html_()
    assert not re.search(r"https?:|href=|url\(|@import|src=\"(?!data:)", page)
    pictures = [
        ElementTree.fromstring(base64.b64decode(s)) for s in re.findall(r'base64,(.*?)"', page)
    ]
    text = " ".join(piece for picture in pictures for piece in picture.itertext())
    assert all(name in text for name in ("<script>: ", "$x_1: ", "variance of $a$ & <b>"))
    order = [report.verdict, *(f"<h2>{h}" for h in ("Conv", "Calib", "Sharp", "The split", "What"))]
    assert sorted(order, key=page.index) == order
    assert "no epistemic part" in page


@pytest.mark.parametrize(
    ("head", "target"),
    [
        ("Categorical", lambda y: np.where(y > 0, "up", "down")),
        ("SoftLabels", lambda y: np.c_[1 + (y > 0), 1 + (y < 0)]),
        ("Poisson", lambda y: np.abs(y).round()),
        ("Quantile", lambda y: y),
        ("Gaussian", lambda y: np.c_[y, y**2]),
    ],
)
def test_every_kind_of_target(rows, head, target, no_pictures):
    (x, y), (x_held, y_held) = rows
    model = uq.BNN(hidden=[], head=getattr(uq.heads, head)())
    fitted = uq.fit(model, x, target(y), method=uq.MAP(steps=30, starts=1), seed=0, compile=False)
    found = uq.report(fitted, x_held, target(y_held)).findings
    assert {"Calibration", "Sharpness"} <= {f.topic for f in found if f.status != "note"}


def test_a_fit_saved_without_its_rows(rows, tmp_path, no_pictures):
    (x, y), held = rows
    fit(x, y, uq.Laplace(draws=100)).save(tmp_path / "fit.nc", data=False)
    loaded = uq.load(tmp_path / "fit.nc", model=linear)
    report = uq.report(loaded, *held)
    assert "better than a baseline" in report.verdict and "to 7 rows" not in report.html
    with pytest.raises(uq.UnsupportedError, match="training rows"):
        uq.checks.loo_pit(loaded)


def advice(report):
    return report.html.split("What to try next")[1].split("<h2>")[0]


def test_no_verdict_is_no_clean_bill(rows, no_pictures):
    (x, y), held = rows
    good = fit(x, y, ClosedForm(draws=100))
    assert "Nothing here needs fixing" in advice(uq.report(good, *held))
    for data in ((x, y), (held[0][:12], held[1][:12])):
        report = uq.report(good, *data)
        assert "cross_validate" in advice(report) and "Nothing here" not in report.html
        assert "good" not in {f.status for f in report.findings if f.topic == "Calibration"}


def test_a_mean_that_is_worse_than_the_baselines_is_a_caution(rows, no_pictures):
    (x, y), (x_held, y_held) = rows
    x_held = np.r_[[[40.0, 0.0]], x_held[1:]]
    report = uq.report(fit(x, y, ClosedForm(draws=100)), x_held, y_held)
    assert report.scores["rmse"] > 1.3 * y_held.std()
    assert any(f.status == "caution" and "RMSE" in f.message for f in report.findings)
    assert "Nothing here" not in report.html and "'x0' is 40" in repr(report)


def test_counts_get_their_two_coverages_explained_and_a_head_advised(no_pictures):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.normal(size=600)})
    y = rng.poisson(np.exp(-0.3 + 0.5 * x.a))

    def report(head):
        method = uq.MAP(starts=1)
        fitted = uq.fit(
            uq.BNN(hidden=[], head=head), x[:300], y[:300], method=method, compile=False
        )
        return uq.report(fitted, x[300:], y[300:])

    assert "NegativeBinomial" in advice(report(uq.heads.Gaussian()))
    counts = report(uq.heads.Poisson())
    assert f"randomisation, the 90% intervals hold {counts.scores['coverage_90']:.1%}" in repr(
        counts
    )


def test_a_target_among_the_inputs_spoils_the_verdict(rows, no_pictures):
    x, y = rows[0]
    table = pd.DataFrame({"a": x[:, 0], "grams": 1000 * y})
    model = uq.BNN(hidden=[], head=uq.heads.Gaussian(noise_sd=0.1))
    fitted = uq.fit(model, table[:100], y[:100], method=uq.MAP(9, starts=1), compile=False)
    report = uq.report(fitted, table[100:], y[100:])
    assert "gives the target away" in report.verdict and "'grams'" in report.findings[0].message
