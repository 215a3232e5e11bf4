"""Every model and method predicts the same after saving and loading."""

import subprocess
import sys
from dataclasses import dataclass, fields, replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyrouq as uq
from pyrouq.fitting.arviz_compat import arviz
from pyrouq.inference.registry import NAMED
from tests.storage.cases import DOSE, LABELS, X, Y, fitted, held_out, line, summary

pytestmark = pytest.mark.filterwarnings("ignore::pyrouq.errors.DiagnosisWarning")


def net(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(1, 3), activation(), nn.Linear(3, 2))


def again(value, folder, model=None, **options):
    value.save(folder / "saved.nc", **options)
    return uq.load(folder / "saved.nc", model)


def assert_same(first, second, x=X):
    np.testing.assert_allclose(summary(second, x[:5]), summary(first, x[:5]), rtol=1e-6, atol=1e-7)


def shortened(method):
    small = {"steps": 20, "draws": 10, "warmup": 10, "chains": 2, "members": 2, "max_tree_depth": 3}
    small |= {"thin": 1, "cycles": 1, "leapfrog_steps": 3}
    return replace(method, **{f.name: small[f.name] for f in fields(method) if f.name in small})


@pytest.mark.filterwarnings("ignore::pyrouq.errors.UQWarning")
@pytest.mark.parametrize("name", NAMED)
def test_every_method(name, tmp_path):
    layers = nn.Linear(1, 3), nn.Tanh(), nn.Dropout(0.2), nn.Linear(3, 2)
    model = uq.BNN(nn.Sequential(*layers)) if "dropout" in name else uq.BNN(hidden=(3,))
    fit = fitted(model, DOSE, Y, shortened(NAMED[name]))
    loaded = again(fit, tmp_path, model if "dropout" in name else None)
    assert_same(fit, loaded, DOSE)
    assert loaded.posterior.equals(fit.posterior)
    assert loaded.method == fit.method
    assert (loaded.guide is None) == (fit.guide is None)
    if name in ("svi", "laplace", "nuts"):
        assert_same(fit, again(fit, tmp_path, data=False), DOSE)


MODELS = {
    "stock priors": lambda: uq.BNN(
        hidden=(3,),
        prior={"*.weight": dist.StudentT(4.0, 0.0, 1.0), "*.bias": uq.priors.Laplace()},
        activation=nn.LeakyReLU(0.3),
        head=uq.heads.Gaussian(noise_sd=dist.LogNormal(-1.0, 0.5)),
    ),
    "horseshoe": lambda: uq.BNN(hidden=(3,), prior=uq.priors.Horseshoe(), activation=nn.SiLU),
    "evidential": lambda: uq.BNN(hidden=(3,), head=uq.heads.Evidential()),
    "mixture": lambda: uq.BNN(hidden=(3,), head=uq.heads.Mixture(2)),
    "exact gp": lambda: uq.GP(uq.kernels.Matern32() + uq.kernels.Linear(), mean=uq.means.Linear()),
    "sparse gp": lambda: uq.GP(inducing=5),
    "stacked gp": lambda: uq.StackedGP(inducing=5),
}


@pytest.mark.parametrize("name", MODELS)
def test_packaged_models_need_no_model_argument(name, tmp_path):
    fit = fitted(MODELS[name]())
    loaded = again(fit, tmp_path)
    assert_same(fit, loaded)
    assert loaded.predict().mean["row"].values.tolist() == X.index.tolist()
    with pytest.raises(uq.InputError, match="needs no model="):
        uq.load(tmp_path / "saved.nc", line)


@dataclass(frozen=True, eq=False)
class Doubled(uq.heads.Heteroscedastic):
    def distribution(self, outputs):
        return super().distribution(2 * outputs)


def wide(name, shape):
    return dist.Normal(0.0, 3.0)


OWN = {
    "function": lambda: line,
    "net": lambda: uq.BNN(net()),
    "prior": lambda: uq.BNN(hidden=(3,), prior=wide),
    "head": lambda: uq.BNN(hidden=(3,), head=Doubled()),
    "deep kernel": lambda: uq.DeepKernel(net(), inducing=5),
}


@pytest.mark.parametrize("name", OWN)
def test_own_code_is_asked_for_and_supplied_afresh(name, tmp_path):
    fit = fitted(OWN[name](), DOSE)
    assert_same(fit, again(fit, tmp_path, OWN[name]()), DOSE)
    with pytest.raises(uq.InputError, match=r"your own .*model=\.\.\."):
        uq.load(tmp_path / "saved.nc")


def test_a_bare_net_will_do_and_another_net_is_refused(tmp_path):
    fit = fitted(uq.BNN(net()), DOSE)
    assert_same(fit, again(fit, tmp_path, net()), DOSE)
    for other in (net(nn.ReLU), nn.Linear(1, 2), uq.BNN()):
        with pytest.raises(uq.InputError, match=r"is not the model|which model= lacks"):
            uq.load(tmp_path / "saved.nc", other)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(1, 2)

    def forward(self, x):
        return self.out(x["nodes"].index_add(0, x["edges"][0], x["nodes"][x["edges"][1]]))


def test_structured_inputs_groups_and_weights(tmp_path):
    graph = {"nodes": DOSE, "edges": np.array([[0, 1, 2], [1, 2, 3]])}
    fit = fitted(uq.BNN(Graph()), graph)
    assert again(fit, tmp_path, Graph()).predict(graph).sd.equals(fit.predict(graph).sd)
    fit = fitted(uq.BNN(hidden=()), groups="site", weights=np.arange(24))
    for data in (True, False):
        assert_same(fit, again(fit, tmp_path, data=data))


def test_an_edited_function_is_refused(tmp_path):
    def edited(x, y=None):
        return line(x + 0.01, y)

    def longer(x, y=None):
        pyro.sample("extra", dist.Normal(0.0, 1.0))
        return line(x, y)

    fitted(line, DOSE).save(tmp_path / "saved.nc")
    for other, how in ((edited, "site 'y' another distribution"), (longer, "extra")):
        with pytest.raises(uq.InputError, match=how):
            uq.load(tmp_path / "saved.nc", other)


def test_an_own_guide_is_lost_and_its_draws_are_not(tmp_path):
    fit = fitted(line, DOSE, Y, uq.SVI(lambda model: AutoNormal(model), steps=10, draws=8))
    loaded = again(fit, tmp_path, line)
    assert_same(fit, loaded, DOSE)
    with pytest.raises(uq.InputError, match="code is not saved"):
        _ = loaded.guide


@pytest.mark.filterwarnings("ignore::pyrouq.errors.UQWarning")
@pytest.mark.parametrize("method", ["scale", "isotonic"])
def test_recalibrators(method, tmp_path):
    learnt = uq.recalibrate(held_out(), Y.to_numpy(), method=method)
    first, second = (f(held_out()).quantile(0.8) for f in (learnt, again(learnt, tmp_path)))
    assert first.equals(second)


def test_without_data_no_row_is_in_the_file(tmp_path):
    fit = fitted(uq.BNN(hidden=(3,)), y=LABELS)
    secrets = [fit.bound.batch.x[i].numpy().tobytes() for i in range(24)] + [b"patient 3"]
    fit.save(tmp_path / "whole.nc")
    assert all(secret in (tmp_path / "whole.nc").read_bytes() for secret in secrets)
    loaded = again(fit, tmp_path, data=False)
    assert not any(secret in (tmp_path / "saved.nc").read_bytes() for secret in secrets)
    assert_same(fit, loaded)
    assert loaded.diagnose().problems == fit.diagnose().problems
    for needs_rows in (loaded.predict, lambda: loaded.to_arviz(groups=["log_likelihood"])):
        with pytest.raises(uq.UnsupportedError, match="data=False"):
            needs_rows()


def test_an_exact_gp_keeps_its_rows_and_says_so(tmp_path):
    fit = fitted(uq.GP())
    with pytest.warns(uq.UQWarning, match="needs its training rows"):
        assert_same(fit, again(fit, tmp_path, data=False))


def test_arviz_opens_the_file(tmp_path):
    fit = fitted(line, DOSE, Y, uq.Laplace(steps=30, draws=200))
    fit.save(tmp_path / "fit.nc")
    data = arviz().from_netcdf(tmp_path / "fit.nc")
    mean = arviz().summary(data, kind="stats", round_to=6)["mean"].astype(float).iloc[0]
    assert mean == pytest.approx(fit.draws.samples["slope/dose"].mean().item(), abs=1e-4)
    assert data["log_likelihood"]["y"].shape[-1] == 24


def test_loading_leaves_global_state_alone(tmp_path):
    fitted(line, DOSE).save(tmp_path / "fit.nc")
    state, names = torch.get_rng_state(), set(pyro.get_param_store().keys())
    uq.load(tmp_path / "fit.nc", line)
    assert torch.equal(state, torch.get_rng_state())
    assert set(pyro.get_param_store().keys()) == names


@pytest.mark.slow
def test_a_new_process_predicts_the_same(tmp_path):
    fit = fitted(uq.StackedGP(inducing=5), DOSE, Y, uq.SVI(steps=10, draws=8))
    fit.save(tmp_path / "fit.nc")
    code = "import sys, pyrouq as uq; print(uq.load(sys.argv[1]).predict([0.5], seed=3).sd.item())"
    out = subprocess.check_output([sys.executable, "-c", code, tmp_path / "fit.nc"], text=True)
    assert float(out) == pytest.approx(fit.predict([0.5], seed=3).sd.item(), rel=1e-9)
