"""One model, any method, the same kind of answer; and nothing outside the fit is touched."""

import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from torch.utils.flop_counter import FlopCounterMode

import pyrouq as uq
from benchmarks.uci_data import load_split
from pyrouq.compiler import Density
from pyrouq.compiler.compile import WORK
from pyrouq.inference import chains
from pyrouq.inference.registry import choose
from tests.program.test_posteriors import line, line_data

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, 100)
Y = 50 + 10 * (np.sin(2 * X) + 0.1 * RNG.normal(size=100))
GRID = np.linspace(-1.9, 1.9, 40)
QUICK = uq.MCLMC(4, 50, 1000, 20)
METHODS = {
    "nuts": uq.NUTS(2, 50, 50, max_tree_depth=8),
    "mclmc": QUICK,
    "sghmc": uq.SGHMC(4, 40, 4000),
    "svi": "svi",
    "flow": "flow",
    "laplace": "laplace",
    "map": "map",
}


@pytest.mark.parametrize("name", METHODS)
def test_each_method_learns_the_function_and_its_noise(name, tmp_path):
    fit = uq.fit(uq.BNN(), X, Y, method=METHODS[name], seed=0)
    pred = fit.predict(GRID)
    split = pred.decompose()
    assert fit.info["method"] == name
    assert np.sqrt(np.mean((pred.mean.values - 50 - 10 * np.sin(2 * GRID)) ** 2)) < 0.8
    assert 0.7 < np.sqrt(split["aleatoric_var"]).mean() < 1.5
    np.testing.assert_allclose(split["aleatoric_var"] + split["epistemic_var"], pred.sd**2)
    np.testing.assert_allclose(fit.predict(GRID[5:8]).sd, pred.sd[5:8], rtol=1e-4)

    samples = {
        site: value.flatten(0, 1) for site, value in fit.draws.samples.items() if site[0] != "_"
    }
    pyro.set_rng_seed(0)
    stock = Predictive(fit.model, {k: v[:: -(-len(v) // 100)] for k, v in samples.items()})(GRID)[
        "y"
    ]
    residual = (stock.reshape(-1, 40).numpy() - pred.mean.values) / pred.sd.values
    assert abs(residual.mean()) < 0.4
    assert 0.75 < residual.std() < 1.25

    fit.save(tmp_path / "fit.nc")
    np.testing.assert_array_equal(uq.load(tmp_path / "fit.nc").predict(GRID).sd, pred.sd)


def global_state():
    store = {name: value.tolist() for name, value in pyro.get_param_store().items()}
    streams = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    checks = torch.distributions.Distribution._validate_args, pyro.poutine.is_validation_enabled()
    return store, streams, checks, torch.get_default_dtype(), torch.get_num_threads()


@pytest.mark.parametrize("method", ["nuts", "mclmc", "svi", "laplace", "map"])
def test_a_seeded_fit_repeats_and_touches_no_global_state(method):
    def model(x, y=None):
        line(x * pyro.param("gain", torch.tensor(1.0)).tanh(), y)

    x, y = line_data()
    with pyro.get_param_store().scope():
        pyro.param("gain", torch.tensor(-7.0))
        before = global_state()
        first, second, other = (uq.fit(model, x, y, method=method, seed=s) for s in (1, 1, 2))
        first.to_arviz(), first.predict(x).sample(2, seed=0)
        assert global_state() == before
    np.testing.assert_array_equal(first.posterior["slope"], second.posterior["slope"])
    np.testing.assert_allclose(other.predict(x).mean, first.predict(x).mean, atol=0.05)


def test_the_draws_do_not_depend_on_the_number_of_cores(monkeypatch):
    x = np.tile(X, 5)
    results = []
    for cores in (1, 2):
        monkeypatch.setattr(chains, "available_cores", lambda cores=cores: cores)
        fit = uq.fit(uq.BNN(), x, np.tile(Y, 5), method=uq.MCLMC(4, 5, 100, 5), seed=0)
        results.append(fit.posterior["0.weight"].values)
    np.testing.assert_array_equal(*results)


def test_a_second_default_fit_on_the_same_shape_builds_nothing():
    uq.fit(uq.BNN(), X, Y, method=QUICK, seed=0)
    before = WORK.copy()
    fit = uq.fit(uq.BNN(), 3 * X[::-1], np.round(Y)[::-1], seed=1)
    assert before == WORK
    assert (fit.info["method"], fit.info["backend"]) == ("mclmc", "native")
    assert "chose 'mclmc'" in fit.info["notices"][-1]


def test_auto_goes_by_kind_and_size():
    big = RNG.normal(size=(250_000, 4))
    assert choose(uq.fitting.bind(line, *line_data()))[0] == "nuts"
    assert choose(uq.fitting.bind(line, big[:, 0], big[:, 1]))[0] == "sghmc"
    assert choose(uq.BNN().bind(big[:1000], big[:1000, 0]))[0] == "mclmc"
    assert choose(uq.BNN().bind(big, big[:, 0]))[0] == "sghmc"


def test_defaults_are_sized_by_a_convolutions_work_and_not_by_its_weights():
    nn, images, y = torch.nn, RNG.normal(size=(300, 1, 32, 32)), RNG.normal(size=300)
    layers = nn.Conv2d(1, 16, 5, padding=2), nn.Conv2d(16, 16, 3, 2, 1), nn.AdaptiveAvgPool2d(1)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2))
    with FlopCounterMode(display=False) as counter:
        net(torch.zeros(1, 1, 32, 32))
    bound = uq.BNN(net).bind(images, y)
    assert bound.multiplications == counter.get_total_flops() / 2
    assert choose(bound)[0] == "sghmc"
    assert np.prod(uq.SGHMC().sizes(Density(bound))) * bound.multiplications <= 1e12
    assert uq.SGHMC(2, steps=50, batch_size=9).sizes(Density(bound)) == (2, 50, 9)
    last = uq.BNN(net, stochastic="last", frozen=True).bind(images, y)
    assert choose(last)[0] == "mclmc"


def test_the_noise_does_not_collapse_onto_a_rounded_target():
    x = np.repeat(np.linspace(0, 3, 20), 5)
    model = uq.BNN(head=uq.heads.Heteroscedastic())
    pred = uq.fit(model, x, np.round(x), method=QUICK, seed=0).predict(x)
    assert pred.decompose()["aleatoric_var"].min() >= 0.999 / 12


def test_a_pipe_gets_no_progress_and_a_terminal_does(capsys, monkeypatch):
    uq.fit(line, *line_data(), seed=0)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    uq.fit(line, *line_data(), seed=0)
    shown = capsys.readouterr().err
    assert "NUTS" in shown
    assert "chose 'nuts'" in shown
    uq.fit(line, *line_data(), seed=0, progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "nut"}, "'nuts'"),
        ({"seed": -1}, "seed=-1"),
        ({"compile": "yes"}, "'auto', True or False"),
        ({"y_sd": 1.0}, "packaged models"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(uq.InputError, match=message):
        uq.fit(line, *line_data(), **options)


def test_bad_settings_are_named():
    with pytest.raises(uq.InputError, match=r"NUTS\(draws=0\)"):
        uq.NUTS(draws=0)
    with pytest.raises(uq.InputError, match=r"Did you mean BNN\(\)"):
        uq.fit(uq.BNN, X, Y)


def test_an_error_inside_the_model_reaches_the_user():
    def model():
        if pyro.sample("a", dist.Normal(0.0, 1.0)) > 2.5:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        uq.fit(model, method="nuts", seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "limit"), [("auto", 3.0), ("svi", 3.25), ("flow", 3.25), ("laplace", 3.25)]
)
def test_concrete(method, limit, data_dir):
    """A split has 103 test rows, and so its coverage an sd of 0.03."""
    coverages = []
    for split in range(3):
        x, y, x_test, y_test = load_split("concrete", split)
        fit = uq.fit(uq.BNN(), x, y, method=method, seed=0)
        score = uq.score(fit.predict(x_test), y_test)
        assert score["nll"] <= limit
        assert score["coverage_90"] >= 0.82 or not fit.diagnose().ok
        coverages.append(score["coverage_90"])
    assert 0.82 <= np.mean(coverages) <= 0.98


@pytest.mark.parametrize(
    "method", [uq.MCLMC(4, 50, 2000, 40), uq.NUTS(2, 30, 30, max_tree_depth=7)]
)
def test_a_net_with_more_weights_than_rows_is_not_overconfident(method):
    """From a fully trained start, the noise is stuck near 0, and 90% intervals cover about 60%."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 30))
    y = np.sin(x[:, 0]) + x[:, 1] + 0.3 * rng.normal(size=600)
    score = uq.score(
        uq.fit(uq.BNN(), x[:200], y[:200], method=method, seed=0).predict(x[200:]), y[200:]
    )
    assert score["nll"] < 1.2  # Ignoring x gives 1.6.
    assert score["coverage_90"] > 0.82


@pytest.mark.slow
def test_a_notebook_shows_a_bar_and_the_fit():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    code = (
        "import pyro, pyro.distributions as dist, pyrouq as uq\n"
        "uq.fit(lambda: pyro.sample('a', dist.Normal(0.0, 1.0)), seed=0)"
    )
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    nbclient.NotebookClient(notebook, timeout=600).execute()
    shown = [output.get("data", {}) for output in notebook.cells[0].outputs]
    assert any("NUTS" in data.get("text/plain", "") for data in shown[:-1])
    assert "no problem found" in shown[-1]["text/html"]


def test_exact_copies_of_rows_are_pointed_out():
    rows, method = np.r_[np.arange(97), 3, 3, 7], uq.MAP(steps=1)
    assert uq.fit(uq.BNN(), X, Y, method=method, seed=0).info["notices"] == []
    notices = uq.fit(uq.BNN(), X[rows], Y[rows], method=method, seed=0).info["notices"]
    assert notices[0].startswith("3 rows are exact copies")
    rows = np.arange(200) % 40
    notices = uq.fit(uq.BNN(), X[rows], Y[rows], method=method, seed=0).info["notices"]
    assert notices[0].startswith("160 rows are exact copies")
