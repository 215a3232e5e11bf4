"""Calls that worked in the release still fit. Names and optional arguments may be added."""

import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrouq as uq
from tests.released import api
from tests.released.saved import POSITIVE, REAL, X, fitted

RELEASED = json.loads(api.RECORD.read_text())


def faults(released, now):
    found = {}
    for name, old in released.items():
        try:
            found[name] = api.breaks(old, now(name))
        except (AttributeError, ImportError, KeyError) as error:
            found[name] = [f"it is gone: {error}"]
    return {name: how for name, how in found.items() if how}


def test_names_and_signatures():
    assert faults(RELEASED["names"], lambda name: api.signature(api.find(name))) == {}


def test_a_star_import_gives_what_it_gave():
    for name in RELEASED["names"]:
        module, _, attribute = name.partition(":")
        if attribute.isidentifier() and module not in {*api.HANDED, "pyrouq.errors"}:
            assert attribute in api.find(f"{module}:").__all__, name


def test_commands_and_flags():
    assert faults(RELEASED["commands"], api.commands().__getitem__) == {}
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    assert project["project"]["scripts"]["pyrouq"] == "pyrouq.cli:main"


@pytest.mark.parametrize(
    ("kind", "base"),
    [
        ("InputError", ValueError),
        ("UnsupportedError", uq.InputError),
        ("FitError", RuntimeError),
        ("UQWarning", UserWarning),
        ("DiagnosisWarning", uq.UQWarning),
    ],
)
def test_errors_are_caught_as_they_were(kind, base):
    assert issubclass(api.find(f"pyrouq.errors:{kind}"), base)


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda x, y=0, *, seed=0, **rest: 0, True),
        (lambda x=0, y=1, z=0, seed=0, *, more=0, **others: 0, True),
        (lambda x, *, seed=0, **rest: 0, False),
        (lambda x, *, y=0, seed=0, **rest: 0, False),
        (lambda x, z=0, y=0, *, seed=0, **rest: 0, False),
        (lambda x, y, *, seed=0, **rest: 0, False),
        (lambda x, y=0, *, seed=0, more, **rest: 0, False),
        (lambda x, y=0, *, key=0, **rest: 0, False),
        (lambda x, y=0, *, seed=0: 0, False),
        (lambda x, /, y=0, *, seed=0, **rest: 0, False),
        (3, False),
    ],
)
def test_only_additions_fit_an_old_signature(new, fits):
    assert (api.breaks("x y= * seed= **rest", api.signature(new)) == []) == fits


def with_head(head, y, **per_row):
    return fitted(uq.BNN(hidden=(), head=head), uq.MAP(steps=5), y, **per_row)


class Located(uq.heads.Head):
    """Every member that the reference shows, overridden. The mean is 7, give or take an offset."""

    n_outputs, scaling, takes = 3, "none", ("offset",)

    def own_outputs(self):
        return pyro.sample("log_sd", dist.Normal(0.0, 1.0))[None]

    def distribution(self, outputs):
        assert outputs.shape[-1] == 4
        return dist.Normal(7 + 0 * outputs[..., 0], outputs[..., 3].exp())


def test_an_own_head_is_obeyed():
    fit = with_head(Located(), POSITIVE)
    pred = fit.predict(X[:2])
    np.testing.assert_allclose(pred.mean, 7, rtol=1e-6)
    np.testing.assert_allclose(pred.sd, np.exp(fit.posterior["log_sd"].item()), rtol=1e-5)
    with pytest.raises(uq.UnsupportedError, match="y_sd"):
        with_head(Located(), POSITIVE, y_sd=np.ones(24))


def test_an_own_head_gets_the_offset_that_it_takes():
    class Shifted(uq.heads.Head):
        n_outputs, takes = 1, ("offset",)

        def distribution(self, outputs):
            return dist.Normal(outputs[..., 0], 1.0)

    fit = with_head(Shifted(), REAL, offset=np.zeros(24))
    low, high = fit.predict(X[[0, 0]], offset=[0.0, 5.0]).mean.values
    assert high - low == pytest.approx(5, rel=1e-5)


def test_an_own_positive_head_is_scaled_and_not_centred():
    class Unit(uq.heads.Head):
        n_outputs = 1

        def distribution(self, outputs):
            return dist.Exponential(1 + 0 * outputs[..., 0])

    pred = with_head(Unit(), POSITIVE).predict(X[:1])
    assert pred.mean.item() == pytest.approx(np.sqrt(np.mean(POSITIVE**2)), rel=1e-5)
    assert pred.sd.item() == pytest.approx(pred.mean.item(), rel=1e-5)


def test_a_ready_head_can_be_subclassed():
    class Centred(uq.heads.StudentT):
        def distribution(self, outputs):
            return super().distribution(0 * outputs)

    np.testing.assert_allclose(with_head(Centred(), REAL).predict(X[:2]).mean, REAL.mean(), 1e-5)


def test_an_own_kernel_is_obeyed():
    @dataclass(frozen=True, eq=False)
    class Quadratic(uq.kernels.Kernel):
        shift: Any = None

        def priors(self, space):
            return {"shift": dist.LogNormal(0.0, 1.0)}

        def between(self, a, b, shift):
            return (a @ b.T + shift) ** 2

        def diagonal(self, x, shift):
            return (torch.sum(x**2, -1) + shift) ** 2

    model = uq.GP(Quadratic(variance=2.0), head=uq.heads.Gaussian(0.3), standardize=False)
    fit, new = fitted(model, uq.MAP(steps=5)), np.array([[0.5], [4.0]])
    shift = fit.posterior["kernel.shift"].item()
    rows = np.r_[X, new]
    k = 2 * (rows @ rows.T + shift) ** 2 + 0.3**2 * np.eye(26)
    gain = np.linalg.solve(k[:24, :24], k[:24, 24:]).T
    variance = np.diag(k[24:, 24:] - gain @ k[:24, 24:])
    np.testing.assert_allclose(fit.predict(new).mean, gain @ REAL, rtol=1e-3)
    np.testing.assert_allclose(fit.predict(new).sd, np.sqrt(variance), rtol=1e-3)
