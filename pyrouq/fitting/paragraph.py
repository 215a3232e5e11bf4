"""A methods paragraph for a paper, written from the fit itself."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache, partial
from importlib.metadata import version
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from pyro import poutine

from pyrouq import __version__
from pyrouq.bnn.gp_prior import MatchedPrior
from pyrouq.bnn.model import BoundBNN
from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.data.frames import as_frame, counted, listing
from pyrouq.data.tensors import parts_of
from pyrouq.fitting.diagnosis import Diagnosis
from pyrouq.fitting.state import FitState
from pyrouq.gp.bound import BoundGP
from pyrouq.gp.kernels import Combination, Sum
from pyrouq.heads import Head
from pyrouq.inference.method import Method
from pyrouq.protocols import BoundModel, Posterior
from pyrouq.protocols.abilities import is_pretrained
from pyrouq.protocols.sites import central_value
from pyrouq.supervised import Supervised

_PYRO = "Bingham et al. (2019). Pyro: Deep Universal Probabilistic Programming. JMLR 20."
_GP = "Rasmussen and Williams (2006). Gaussian Processes for Machine Learning. MIT Press."
_R_HAT = (
    "Vehtari et al. (2021). Rank-Normalization, Folding, and Localization: An Improved R-hat for "
    "Assessing Convergence of MCMC. Bayesian Analysis 16."
)
_SVI = "Hoffman et al. (2013). Stochastic Variational Inference. JMLR 14."
_METHODS = {
    "nuts": (
        "the No-U-Turn Sampler",
        "Hoffman and Gelman (2014). The No-U-Turn Sampler: Adaptively Setting Path Lengths in "
        "Hamiltonian Monte Carlo. JMLR 15.",
    ),
    "hmc": (
        "Hamiltonian Monte Carlo",
        "Neal (2011). MCMC Using Hamiltonian Dynamics. Handbook of Markov Chain Monte Carlo.",
    ),
    "mclmc": (
        "microcanonical Langevin Monte Carlo",
        "Robnik et al. (2023). Microcanonical Hamiltonian Monte Carlo. JMLR 24.",
    ),
    "sghmc": (
        "stochastic-gradient Hamiltonian Monte Carlo",
        "Chen et al. (2014). Stochastic Gradient Hamiltonian Monte Carlo. ICML.",
    ),
    "metropolis": (
        "the Metropolis algorithm",
        "Metropolis et al. (1953). Equation of State Calculations by Fast Computing Machines. "
        "Journal of Chemical Physics 21.",
    ),
    "svi": ("stochastic variational inference", _SVI),
    "flow": ("stochastic variational inference with a normalising flow", _SVI),
    "laplace": (
        "the Laplace approximation",
        "MacKay (1992). A Practical Bayesian Framework for Backpropagation Networks. Neural "
        "Computation 4.",
    ),
    "ensemble": (
        "an ensemble of separate fits",
        "Lakshminarayanan et al. (2017). Simple and Scalable Predictive Uncertainty Estimation "
        "Using Deep Ensembles. NeurIPS.",
    ),
    "dropout": (
        "Monte Carlo dropout",
        "Gal and Ghahramani (2016). Dropout as a Bayesian Approximation: Representing Model "
        "Uncertainty in Deep Learning. ICML.",
    ),
    "swag": (
        "SWAG",
        "Maddox et al. (2019). A Simple Baseline for Bayesian Uncertainty in Deep Learning. "
        "NeurIPS.",
    ),
    "map": ("maximum a posteriori estimation", ""),
}
_PER_ROW = {
    "weights": "case weights",
    "y_sd": "a known measurement error",
    "offset": "an offset",
    "censored": "censoring",
    "trials": "a number of trials",
}


def settled(method: Method, posterior: Posterior) -> Method:
    """The method, with each setting that was left open as the fit then chose it.

    A method reports such a choice in ``posterior.info``, under the setting's own name.
    """
    chains, draws = posterior.shape
    chosen = {"chains": chains + posterior.info.get("dropped_chains", 0)} | posterior.info
    chosen = ({} if posterior.info.get("interrupted") else {"draws": draws}) | chosen
    for name in [f.name for f in fields(method) if f.init and getattr(method, f.name) is None]:
        with suppress(ValueError):  # Such as no steps at all, which no user may ask for.
            method = replace(method, **{name: chosen.get(name)})
    return method


def paragraph(fit: FitState, diagnosis: Diagnosis) -> str:
    """The paragraph, a blank line, and a line for each reference."""
    bound, name = fit.bound, fit.info["method"]
    words, source = _METHODS.get(name, (f"the method {type(fit.method).__name__}", ""))
    if getattr(fit.method, "proposal", None) is not None:
        words += ", with Hastings's correction for a proposal of our own"
    sources = [_GP] * isinstance(bound, BoundGP) + [source] * bool(source)
    sentences = [*_model(fit), _priors(bound), *_priors_on_the_function(bound)]
    sentences.append(f"The model was fitted by {words}{_cited(source)}{_settings(fit.method)}.")
    figures = {k: v for k, v in diagnosis.table.items() if not isinstance(v, str) and k != "draws"}
    if shown := [_plain(name, value) for name, value in figures.items()]:
        chains = any("R-hat" in name for name in figures)
        sources += [_R_HAT] * chains
        sentences.append(f"Diagnostics{_cited(_R_HAT) * chains}: {', '.join(shown)}.")
    sentences += [f"The fit failed a check. {problem}" for problem in diagnosis.problems]
    made = fit.info.get("versions")
    software = [f"{k} {v}{_cited(_PYRO) * (k == 'Pyro')}" for k, v in (made or versions()).items()]
    sentences.append(
        f"The seed was {fit.info['seed']}. The software "
        + ("was" if made else "that reads the fit, which did not record its own, is")
        + f" {_named(software)}."
    )
    return " ".join(filter(None, sentences)) + "\n\n" + "\n".join(sorted([*sources, _PYRO]))


@cache
def versions() -> dict[str, str]:
    """Of the software that a fit's numbers depend on."""
    names = {"Pyro": "pyro-ppl", "PyTorch": "torch", "nutpie": "nutpie"}
    found = {name: version(package) for name, package in names.items()}
    return {"pyrouq": __version__, **found, "Python": platform.python_version()}


def _plain(name: str, value: Any) -> str:
    return f"{name} {value:.3f}" if isinstance(value, float) else f"{name} {value:,}"


def _cited(source: str) -> str:
    authors, _, rest = source.partition(" (")
    return f" ({authors} {rest[:4]})" if source else ""


def _model(fit: FitState) -> Iterator[str]:
    bound = fit.bound
    n = len(bound.index) if fit.has_rows else fit.info.get("streamed_rows")
    rows = f", on {counted(n, 'row')}" if n else ""
    if not isinstance(bound, Supervised):
        nodes = bound.example_trace.nodes.values()
        seen = [s for s in nodes if handlers.is_observed(s) and not handlers.is_deterministic(s)]
        terms = [
            f"{s['name']} ({'a log-density term' if handlers.is_factor(s) else _family(s['fn'])})"
            for s in seen
        ]
        yield f"The model was the Pyro program {bound.name}{rows}."
        yield f"It observes {_named(terms)}." if terms else ""
        return
    columns = [column.name for column in bound.encoder.columns]
    given = f" from {_named(columns)}" if columns else ""
    yield (
        f"We modelled {_named(bound.target.names)}{given}{rows}, by {_architecture(bound)}, with "
        f"the {_head(bound.head)} likelihood{', chosen from the training rows' * bound.chose_head}."
    )
    if groups := [f"{k} ({counted(len(v), 'level')})" for k, v in bound.groups.levels.items()]:
        yield f"It had a normally distributed effect for each {_named(groups)}."
    if extras := [v for k, v in _PER_ROW.items() if getattr(bound.batch, k) is not None]:
        yield f"The rows had {_named(extras)}."
    if bound.noisy_inputs:
        yield (
            "Inputs had a known measurement error. Their true values were latent, and normally "
            "distributed about a linear function of the exact inputs."
        )
    if gaps := [column.name for column in bound.encoder.columns if column.indicator]:
        yield (
            f"Empty cells of {_named(gaps)} were filled with a typical training value, and marked "
            "by an indicator."
        )
    if getattr(bound.source, "standardize", False) and not is_pretrained(bound):
        lengths = ", but for lengths, which are in the inputs' units" * isinstance(bound, BoundGP)
        target = " and the target" * (set(bound.target.scale) != {1.0})
        yield f"Numeric inputs{target} were standardised, and priors are on that scale{lengths}."


def _named(names: Any) -> str:
    names = list(map(str, names))
    if len(names) > 20:
        return f"{', '.join(names[:20])} and {len(names) - 20:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _head(head: Any) -> str:
    """Its name, with any head inside it and any setting that is not the default."""
    own = [(f, getattr(head, f.name)) for f in fields(head) if f.repr]
    parts = [
        _head(value) if isinstance(value, Head) else f"{f.name}={value}"
        for f, value in own
        if value is not None and str(value) != str(f.default)
    ]
    return type(head).__name__ + f"({', '.join(parts)})" * bool(parts)


def _architecture(bound: Supervised) -> str:
    source = bound.source
    if isinstance(bound, BoundGP):
        sizes = [layer.support.size for layer in getattr(bound, "stack", ())]
        kernels = source.kernel if isinstance(source.kernel, tuple) else [source.kernel]
        kind = {0: "an exact", 1: "a sparse"}.get(len(sizes), f"a {len(sizes)}-layer")
        points = f" and {_named(sizes)} inducing points" if sizes else ""
        net = " on the features of a neural network" * ("net" in bound.modules)
        named = _named(dict.fromkeys(map(_kernel, kernels)))
        return f"{kind} Gaussian process{_cited(_GP)}{net} with the {named} kernel{points}"
    if not isinstance(bound, BoundBNN):
        return f"the model {bound.name}"
    if not bound.widths:
        weights = sum(p.numel() for p in source.net.parameters())
        return f"a Bayesian neural network ({type(source.net).__name__}, {weights:,} weights)"
    if len(bound.widths) == 2:
        return "a Bayesian " + ("linear model" if bound.is_linear else "model of monotone curves")
    activation = getattr(source.activation, "__name__", source.activation)
    hidden = bound.widths[1:-1]
    return (
        f"a Bayesian neural network with {counted(len(hidden), 'hidden layer')} of "
        f"{_named(hidden)} {activation} units"
    )


def _kernel(kernel: Any) -> str:
    if isinstance(kernel, Combination):
        sign = " + " if isinstance(kernel, Sum) else " × "
        return f"({sign.join(map(_kernel, kernel.parts))})"
    values = {f.name: getattr(kernel, f.name) for f in fields(kernel)}
    fixed = [f"{k}={v}" for k, v in values.items() if v is not None and not hasattr(v, "log_prob")]
    return type(kernel).__name__ + f"({', '.join(fixed)})" * bool(fixed)


def _priors(bound: BoundModel) -> str:
    """The program is run twice, to tell a prior's constants from what other sites decide."""
    if not bound.sites:
        return ""
    with poutine.block(), isolated(1, bound.dtype), validation(False), torch.no_grad():
        moved = handlers.Choose(partial(central_value, jitter=0.5))
        other = bound.trace(moved, {}, bound.example).nodes
    sites: dict[str, list[str]] = {}
    for name in bound.sites:
        first = bound.example_trace.nodes[name]["fn"]
        prior = _prior(first, other[name]["fn"] if name in other else first)
        sites.setdefault(prior, []).append(name)
    said = [f"{prior} for {listing(names, 12)}" for prior, names in list(sites.items())[:20]]
    text = f"The priors were {'; '.join(said)}{'; and others' * (len(sites) > 20)}."
    if isinstance(bound, BoundBNN) and isinstance(bound.gp_prior, MatchedPrior):
        text += (
            " The weights are a linear map of the '_raw' sites, fitted so that the net's prior "
            f"functions are like a Gaussian process with the {_kernel(bound.source.prior.kernel)} "
            f"kernel: their correlations were within {bound.gp_prior.error:.3f} of its."
        )
    elif isinstance(bound, BoundBNN) and any(f"{w}_raw" in bound.sites for w in bound.priors):
        text += (
            " Weights with a '_raw' site were non-centred: each is that site times its learnt "
            "scales and a fixed factor."
        )
    if points := list(bound.example_trace.param_nodes):
        text += f" {listing(points, 6)} had point estimates."
    return text


def _priors_on_the_function(bound: BoundModel) -> Iterator[str]:
    if not isinstance(bound, Supervised):
        return
    classes = bound.target.classes
    what = f"probability of {classes[-1]}" if classes else "mean"
    if isinstance(bound, BoundBNN) and bound.monotone:
        curves = bound.monotone.curves
        ways = [f"{'rise' if c.direction > 0 else 'fall'} with {c.name}" for c in curves]
        yield f"The {what} was constrained to {_named(ways)}."
    if (beliefs := bound.beliefs) is not None:
        places = [place for belief in bound.source.beliefs for place in _places(belief.x)]
        said = [
            f"Normal({mean:.4g}, {sd:.4g}){place}"
            for mean, sd, place in zip_longest(beliefs.mean, beliefs.sd, places, fillvalue="")
        ]
        yield (
            f"The prior was multiplied by beliefs about the {what}, in the data's units: "
            f"{_named(said)}."
        )


def _places(x: Any) -> list[str]:
    """Words for each row of a belief, unless they are images, or have many columns."""
    parts = parts_of(x, "x").values()
    if any(np.ndim(part) > (2 if len(parts) == 1 else 1) for part in parts):
        return []
    table = as_frame(x, "x").rename(columns=lambda k: f"x{k}" if isinstance(k, int) else k)
    rows = table.to_dict("records") if table.shape[1] <= 8 else []
    return [f" at ({', '.join(f'{k} = {v}' for k, v in row.items())})" for row in rows]


def _family(fn: Any) -> str:
    return type(handlers.unwrapped(fn)).__name__.lstrip("_")


def _prior(fn: Any, again: Any) -> str:
    fn, again = handlers.unwrapped(fn), handlers.unwrapped(again)
    names = [name for name in getattr(fn, "arg_constraints", {}) if name != "logits"]
    parts = []
    for name in names if "scale_tril" not in names else ():
        value, other = torch.as_tensor(getattr(fn, name)), torch.as_tensor(getattr(again, name))
        if value.shape != other.shape or not torch.equal(value, other):
            parts.append(f"{name} set by other parameters")
        else:
            ends = dict.fromkeys(f"{float(end):.3g}" for end in (value.min(), value.max()))
            parts.append(f"{name}={' to '.join(ends)}")
    return _family(fn) + f"({', '.join(parts)})" * bool(parts)


def _settings(method: Method) -> str:
    said = []
    for name in (f.name for f in fields(method) if f.repr):
        value = getattr(method, name)
        if isinstance(value, float):
            said.append(f"{name}={value:.3g}")
        elif value is not None:
            said.append(f"{name}={getattr(value, '__name__', value)}")
    return f", with {', '.join(said)}" if said else ""
