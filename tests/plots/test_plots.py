import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import pyrouq as uq
from benchmarks.check_power import ClosedForm, fit, linear, linear_data
from pyrouq import checks, plots
from pyrouq.plots import answers

gaussians, probs = uq.Prediction.from_gaussians, uq.Prediction.from_probs
X, Y = linear_data(np.random.default_rng(0), 60)
TABLE = pd.DataFrame(X, columns=["$x_1", r"$\nope$"])
PRED = gaussians([X[:, 0], X[:, 0] + X[:, 1]], 1.0)
CLASSES, LABELS = probs(1 / (1 + np.exp(-X[:, 0])), ["_a", "$^$"]), np.where(Y > 0, "$^$", "_a")


def on_table(x):
    return gaussians(x.to_numpy().T, 1.0)


def line_on_table():
    model = uq.BNN(hidden=(), head=uq.heads.Gaussian())
    return uq.fit(model, TABLE, Y, method=uq.Laplace(draws=100), seed=0)


ARGUMENTS = {
    "bands": lambda f: (PRED, TABLE[r"$\nope$"]),
    "baseline": lambda f: (CLASSES, LABELS),
    "by_group": lambda f: (PRED, Y, TABLE),
    "calibration": lambda f: (PRED, Y),
    "coverage": lambda f: (checks.coverage(PRED, Y),),
    "disentanglement": lambda f: (checks.disentanglement(linear, X, Y, method=f.method),),
    "effect": lambda f: (line_on_table(), "$x_1"),
    "error_detection": lambda f: (PRED, Y),
    "functions": lambda f: (line_on_table(),),
    "importance": lambda f: (line_on_table(), TABLE[::2] + 0.1, Y[::2]),
    "loo_pit": lambda f: (f,),
    "losses": lambda f: (fit(X, Y, uq.MAP(steps=20)),),
    "observed_predicted": lambda f: (PRED, Y),
    "ood_detection": lambda f: (PRED, PRED),
    "pit": lambda f: (PRED, Y),
    "prior_posterior": lambda f: (f,),
    "prior_sensitivity": lambda f: (f,),
    "qq": lambda f: (PRED, Y),
    "reliability": lambda f: (CLASSES, LABELS),
    "risk_coverage": lambda f: (CLASSES, LABELS),
    "sampler_agreement": lambda f: (checks.sampler_agreement(f, X),),
    "sbc": lambda f: (checks.sbc(linear, X, Y, method=ClosedForm(draws=9), replicates=10),),
    "sobol": lambda f: (on_table, TABLE),
    "split": lambda f: (PRED,),
    "uncertainty_map": lambda f: (on_table, TABLE),
}


@pytest.fixture(scope="module")
def fitted():
    return fit(X, Y, ClosedForm(draws=1000))


@pytest.mark.parametrize("name", plots.__all__)
def test_each_plot_draws_on_given_axes_with_labels_and_no_global_change(name, fitted):
    before, ax = dict(matplotlib.rcParams.copy()), Figure().add_subplot()
    assert getattr(plots, name)(*ARGUMENTS[name](fitted), ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), format="svg")  # Names that are bad maths would raise here.
    assert ax.get_title() and ax.get_xlabel() and ax.has_data()
    assert dict(matplotlib.rcParams.copy()) == before


def test_every_check_has_a_plot():
    assert set(checks.__all__) - set(plots.__all__) == {
        "Check",
        "Scores",
        "advise",
        "compare",
        "compare_priors",
        "cross_validate",
        "score",
    }


def test_bands_are_the_two_intervals_in_the_order_of_x():
    pred = gaussians([[2.0, 0.0, 1.0], [4.0, 2.0, 3.0]], 1.0)
    ax = plots.bands(pred, [30, 10, 20], ax=Figure().add_subplot())
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[10, 1], [20, 2], [30, 3]])
    for band, of in zip(ax.collections, ("y", "mean"), strict=True):
        heights = band.get_paths()[0].vertices[:, 1]
        assert heights.max() == pytest.approx(pred.interval(0.9, of)[1].max().item())


def test_the_map_is_the_right_way_round():
    def model(x):
        return gaussians([0 * x.b, 2 * x.b], 1.0)

    table = pd.DataFrame({"kind": ["u", "v"], "a": [0.0, 1.0], "b": [0.0, 5.0]})
    ax = plots.uncertainty_map(model, table, margin=0, resolution=2, ax=Figure().add_subplot())
    np.testing.assert_allclose(ax.collections[0].get_array(), [[0, 0], [5, 5]])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("a", "b")


def test_overlaid_curves_differ_in_more_than_colour():
    ax = plots.coverage(PRED, Y, label="one", ax=Figure().add_subplot())
    plots.coverage(gaussians(0 * Y, 3.0), Y, label="_two", ax=ax)
    assert [text.get_text().strip() for text in ax.get_legend().texts][1:] == ["one", "_two"]
    assert ax.lines[-1].get_marker() != ax.lines[-2].get_marker()


@pytest.mark.parametrize("dated", [False, True])
def test_the_ticks_for_rows_leave_out_no_part_of_a_long_tail(dated):
    cells = pd.Series([*np.linspace(0, 1, 5000), 30.0, 55.0, 70.0, 100.0])
    ax = Figure().subplots()
    answers._rug(ax, pd.to_datetime(cells, unit="D") if dated else cells)
    ticks = [segment[0, 0] for segment in ax.collections[0].get_segments()]
    assert len(ticks) < 1000 and ticks[-4:] == pytest.approx([30, 55, 70, 100])
