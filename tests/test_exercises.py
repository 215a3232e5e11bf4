"""The course's `check` tells a student what is wrong. The solutions show that it accepts."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.reparam import LocScaleReparam
from scipy import stats

import pyrouq as uq
from tutorials.course import check, marking


def noisy(prior, *, by_row=False, used=True, observed=True):
    def model(x, y=None):
        noise = pyro.sample("noise", prior.expand([len(x)]) if by_row else prior)
        fn = dist.Normal(torch.zeros(len(x)), noise.abs() if used else 0.1)
        pyro.sample("y", fn, obs=y if observed else None)

    return model


def dose(prior):
    def model(x, y=None):
        pyro.sample("germinated", dist.Binomial(100, logits=pyro.sample("b", prior) * x), obs=y)

    return model


def battery(direction=-1, cycles=0.0, mean=100.0, sd=2.0):
    belief = uq.priors.Belief({"cycles": cycles}, mean=mean, sd=sd)
    return uq.BNN(monotone={"cycles": direction}, beliefs=[belief])


def funnel():
    pyro.sample("w", dist.Normal(0.0, (pyro.sample("v", dist.Normal(0.0, 3.0)) / 2).exp()))


def unfunnelled(power, sd=3.0):
    def model():
        v, z = pyro.sample("v", dist.Normal(0.0, sd)), pyro.sample("z", dist.Normal(0.0, 1.0))
        pyro.deterministic("w", (power * v).exp() * z)

    return model


def slopes(each):
    def model(x, y=None):
        shape = {"all": [], "farm": [x["n_farm"]], "field": [len(x["farm"])]}[each]
        slope = pyro.sample("slope", dist.Normal(torch.zeros(shape), 1.0))
        slope = slope[x["farm"]] if each == "farm" else slope
        pyro.sample("crop", dist.Normal(slope * x["nitrogen"], 1.0), obs=y)

    return model


def correlated(learned_mean=True, learned_sd=True):
    def model(x, y=None):
        mu = pyro.sample("mu", dist.Normal(torch.zeros(2), 2.0).to_event(1)) * learned_mean
        tau = pyro.sample("tau", dist.HalfNormal(torch.ones(2)).to_event(1)) ** int(learned_sd)
        root = tau[:, None] * pyro.sample("root", dist.LKJCholesky(2, 2.0))
        with pyro.plate("farm", x["n_farm"]):
            own = pyro.sample("own", dist.MultivariateNormal(mu, scale_tril=root))[x["farm"]]
        pyro.sample("crop", dist.Normal(own[:, 0] + own[:, 1] * x["nitrogen"], 1.0), obs=y)

    return model


def log_noise(x, y=None):
    noise = pyro.deterministic("noise", pyro.sample("log", dist.Normal(0.0, 1.0)).exp())
    pyro.sample("y", dist.Normal(x[:, 0], noise), obs=y)


def one_sided():
    v, z = pyro.sample("v", dist.Normal(0.0, 3.0)), pyro.sample("z", dist.HalfNormal(1.0))
    pyro.deterministic("w", (v / 2).exp() * z)


def gaussians(mean):
    return uq.Prediction.from_gaussians(mean, 1.0)


RANK = np.arange(100)
IMAGES = uq.Prediction.from_probs(np.c_[0.999 - RANK / 200, 0.001 + RANK / 200])  # Surest first.
YEAR = np.arange(80, 104) / 8
CURVE = uq.datasets.changing_noise(4000, seed=1).truth().mean
VISITS = gaussians([9.0])
STEPS = np.random.default_rng(0).normal(0, 0.3, (1000, 24))
PATHS = 19 + STEPS.cumsum(1)

# An exercise, a mistake, and a part of the hint that it should get.
MISTAKES = [
    ("1.1", {"split": lambda m, s: (m.var(), np.mean(s**2))}, "swapped"),
    ("1.1", {"split": lambda m, s: (s.mean() ** 2, m.var())}, "Square each sd first"),
    ("1.1", {"split": lambda m, s: (s.mean(), m.std())}, "Only variances add"),
    ("1.1", {"split": lambda m, s: (s.var(), m.mean())}, "mean over the draws"),
    ("1.2", {"aleatoric": 500, "epistemic": 4}, "swapped"),
    ("1.2", {"aleatoric": 0.25, "epistemic": 0.002}, "not the reverse"),
    ("1.2", {"aleatoric": 2, "epistemic": 20}, "divide sds"),
    ("1.3", {"entropy": 0.69}, "reveal=True"),
    ("1.3", {"entropy": 0.01}, "Add the error"),
    ("1.3", {"entropy": 0.36 / np.log(2)}, "nats"),
    ("2.1", {"pinball": lambda y, q, t: np.maximum(t * (q - y), (t - 1) * (q - y))}, "swapped"),
    ("2.1", {"pinball": lambda y, q, t: t * abs(y - q)}, "1 - tau for each unit"),
    ("2.1", {"pinball": lambda y, q, t: np.mean(t * abs(y - q))}, "1 - tau for each unit"),
    ("2.2", {"coverage": [100, 98, 72]}, "shares"),
    ("2.2", {"coverage": [0.72, 0.98, 1]}, "left third first"),
    ("2.2", {"coverage": [0.88, 0.87, 0.89]}, "constant noise"),
    ("2.3", {"gaussian": 0.03, "student": 0.25}, "swapped"),
    ("2.3", {"gaussian": 0.35, "student": 0.25}, "true curve"),
    ("2.3", {"gaussian": 0.06, "student": 0.001}, "Take the root"),
    ("3.1", {"decay": lambda noise, prior: prior**2 / noise**2}, "upside down"),
    ("3.1", {"decay": lambda noise, prior: noise / prior}, "variance"),
    ("3.1", {"decay": lambda noise, prior: 0.01}, "negative log posterior"),
    ("3.2", {"model": noisy(dist.Normal(0.0, 1.0))}, "negative sd"),
    ("3.2", {"model": noisy(dist.HalfNormal(1.0), by_row=True)}, "out of the plate"),
    ("3.2", {"model": noisy(dist.HalfNormal(1.0), used=False)}, "not the sd of `y`"),
    ("3.2", {"model": noisy(dist.HalfNormal(1.0), observed=False)}, "obs=y"),
    ("3.2", {"model": lambda x, y: pyro.sample("sd", dist.HalfNormal(1.0))}, "Yours are sd"),
    ("3.3", {"gap": 7, "outside": 1}, "after by before"),
    ("3.3", {"gap": 1, "outside": 0.15}, "swapped"),
    ("4.1", {"sd_of_sum": lambda n, s: n * s}, "Variances add"),
    ("4.1", {"sd_of_sum": lambda n, s: s / n**0.5}, "prior that divides"),
    ("4.2", {"model": dose(dist.Normal(1.0, 1.0))}, "does harm"),
    ("4.2", {"model": dose(dist.HalfNormal(0.1))}, "rules out a slope of 2"),
    ("4.2", {"model": dose(dist.HalfNormal(100.0))}, "narrower"),
    ("4.3", {"model": uq.BNN()}, "Nothing stops"),
    ("4.3", {"model": uq.BNN(monotone={"cycles": -1})}, "where the capacity starts"),
    ("4.3", {"model": battery(direction=1)}, "rise with use"),
    ("4.3", {"model": battery(mean=1.0)}, "percent"),
    ("4.3", {"model": battery(sd=4.0)}, "variance"),
    ("5.1", {"share": lambda rho: 1 - rho**2}, "share of the variance"),
    ("5.2", {"ess": [4, 5, 160]}, "order"),
    ("5.2", {"ess": [4000, 4000, 4000]}, "step_size"),
    ("5.2", {"ess": [1, 2, 1]}, "Give the ESS"),
    ("5.3", {"share": 0.69}, "lesson's figure"),
    ("5.3", {"share": 0.1}, "Fit NUTS again"),
    ("6.1", {"ess": 3 / 0.05}, "root"),
    ("6.2", {"a": 1.0, "square": 1.5, "one_chain": 1.0}, "swapped"),
    ("6.2", {"a": 1.0, "square": 1.0, "one_chain": 1.0}, "same sign"),
    ("6.3", {"model": funnel}, "that is the funnel"),
    ("6.3", {"model": unfunnelled(0.0)}, "another model"),
    ("6.3", {"model": unfunnelled(1.0)}, "exp(v / 2)"),
    ("6.3", {"model": unfunnelled(0.5, sd=1.0)}, "sd of 3"),
    ("6.3", {"model": one_sided}, "centred on 0"),
    ("7.1", {"information": lambda p: stats.entropy(p.mean(0))}, "total entropy"),
    ("7.1", {"information": lambda p: stats.entropy(p, axis=1).mean()}, "aleatoric part, the"),
    ("7.2", {"pred": IMAGES, "kept": RANK[:90]}, "not positions"),
    ("7.2", {"pred": IMAGES, "kept": RANK >= 90}, "You keep 10%"),
    ("7.2", {"pred": IMAGES, "kept": RANK >= 10}, "surest"),
    ("7.2", {"pred": IMAGES, "kept": RANK % 10 < 9}, "Rank them"),
    ("7.3", {"epistemic": 0.4, "auroc": 0.9}, "MAP"),
    ("7.3", {"epistemic": 0, "auroc": 0.5}, "by='total'"),
    ("8.1", {"share": lambda nu: 1 / nu}, "their sum"),
    ("8.1", {"share": lambda nu: nu / (1 + nu)}, "aleatoric share"),
    ("8.2", {"shares": [0.5, 0.5, 0.5]}, "regularizer"),
    ("8.2", {"shares": [0.5, 0.3, 0.1]}, "They fall"),
    ("8.3", {"aleatoric": 2.0, "epistemic": 1.1}, "evidential"),
    ("9.1", {"mean": 2, "variance": 4}, "it is fixed"),
    ("9.2", {"pred": gaussians(0.3 * YEAR)}, "misses the cycle"),
    ("9.2", {"pred": gaussians(1.5 + np.sin(2 * np.pi * YEAR))}, "misses the trend"),
    ("9.2", {"pred": gaussians(YEAR[:8])}, "has 8 rows"),
    ("9.2", {"pred": YEAR}, "Give a Prediction"),
    ("9.3", {"runs": np.linspace(-1, 2, 151)}, "151 runs"),
    ("9.3", {"runs": np.linspace(0, 2, 10)}, "'ei'"),
    ("10.1", {"variance": lambda f, c: f**2 @ np.diag(c)}, "whole matrix"),
    ("10.2", {"entropies": [0.1, 0.1, 0.1]}, "its own rate"),
    ("10.2", {"entropies": [0.1, 0.15, 0.4]}, "epistemic part"),
    ("10.3", {"accuracies": [0.95, 0.95, 0.95]}, "augmented"),
    ("11.1", {"fewest": lambda level: 1 / (1 - level)}, "One too many"),
    ("11.1", {"fewest": lambda level: np.ceil(level / (1 - level))}, "floating point"),
    ("11.1", {"fewest": lambda level: level / (1 - level)}, "Round up"),
    ("11.2", {"bound": np.quantile}, "plain quantile"),
    ("11.2", {"bound": lambda scores, level: np.sort(scores)[19]}, "counts from 0"),
    ("11.2", {"bound": lambda s, level: np.sort(s)[int(np.ceil(level * len(s)))]}, "too high"),
    ("11.3", {"lower": CURVE - 0.4, "upper": CURVE + 0.4}, "that group by itself"),
    ("11.3", {"lower": CURVE - 9, "upper": CURVE + 9}, "Elsewhere they hold 100%"),
    ("12.1", {"percent": lambda b: 100 * b}, "exp first"),
    ("12.1", {"percent": lambda b: 100 * np.exp(b)}, "Give the change"),
    ("12.2", {"pred": VISITS, "chance": stats.norm.sf(1)}, "more than 9"),
    ("12.2", {"pred": VISITS, "chance": stats.poisson.sf(9, 9)}, "Poisson"),
    ("12.3", {"columns": ["plan", "income"]}, "Income goes with"),
    ("12.3", {"columns": "plan"}, "Give a list"),
    ("12.3", {"columns": []}, "by lot"),
    ("13.1", {"weight": lambda n, tau, sigma: tau**2 / (tau**2 + sigma**2)}, "over n"),
    ("13.1", {"weight": lambda n, tau, sigma: n * tau / (n * tau + sigma)}, "by variances"),
    ("13.2", {"model": slopes("all")}, "same slope"),
    ("13.2", {"model": slopes("field")}, "farms' plate"),
    ("13.2", {"model": slopes("farm")}, "not pooled"),
    ("13.2", {"model": correlated(learned_mean=False)}, "not pooled"),
    ("13.2", {"model": correlated(learned_sd=False)}, "not pooled"),
    ("13.3", {"paths": 19 + STEPS, "chance": 0.1}, "unrelated"),
    ("13.3", {"paths": PATHS, "chance": np.mean(PATHS < 18)}, "share of dry months"),
    ("13.3", {"paths": PATHS, "chance": 1 - (PATHS >= 18).mean(0).prod()}, "not independent"),
    # An answer of the wrong form.
    ("6.1", {"answer": 3600}, "Give ess="),
    ("6.1", {"ess": "many"}, "I got a str"),
    ("6.1", {"ess": np.nan}, "NaN"),
    ("2.2", {"coverage": [1, 0.7]}, "I got the shape (2,)"),
    ("5.1", {"share": 0.6}, "do not call it"),
]


@pytest.mark.parametrize("number, answer, hint", MISTAKES, ids=[one[0] for one in MISTAKES])
def test_a_mistake_gets_its_hint(number, answer, hint, capsys):
    check(number, **answer)
    printed = capsys.readouterr().out
    assert printed.startswith(f"Exercise {number}: not yet.") and hint in printed


OTHER_WAYS = [
    ("2.1", {"pinball": lambda y, q, t: np.maximum(t * (y - q), (t - 1) * (y - q)).mean()}),
    ("2.1", {"pinball": lambda y, q, t: torch.maximum(t * (y - q), (t - 1) * (y - q)).sum()}),
    ("3.2", {"model": log_noise}),
    ("3.2", {"model": noisy(dist.HalfNormal(torch.ones(1)).to_event(1))}),
    ("6.1", {"ess": torch.tensor(3600.0, requires_grad=True)}),
    ("6.3", {"model": pyro.poutine.reparam(funnel, {"w": LocScaleReparam(0.0)})}),
    ("7.1", {"information": lambda p: (p * (p.log() - p.mean(0).log())).sum(1).mean()}),
    ("13.2", {"model": correlated()}),
]


@pytest.mark.parametrize("number, answer", OTHER_WAYS, ids=[one[0] for one in OTHER_WAYS])
def test_a_right_answer_may_be_written_in_another_way(number, answer, capsys):
    check(number, **answer)
    assert capsys.readouterr().out == f"Exercise {number}: right.\n"


def test_every_exercise_has_a_mistake_here():
    assert {number for number, *_ in MISTAKES} == set(marking.EXERCISES)


@pytest.mark.parametrize("ess", [3600, 3599.9, np.array([3600]), torch.tensor(3600.0)])
def test_a_right_answer_may_take_any_numeric_form(ess, capsys):
    check("6.1", ess=ess)
    assert capsys.readouterr().out == "Exercise 6.1: right.\n"


def test_marking_leaves_the_students_random_numbers_alone():
    before = torch.get_rng_state()
    check("3.2", model=noisy(dist.HalfNormal(1.0)))
    assert torch.equal(before, torch.get_rng_state())


def test_an_error_in_the_students_code_comes_through():
    with pytest.raises(ZeroDivisionError):
        check("5.1", share=lambda rho: 1 / 0)


def test_an_unknown_exercise_is_refused():
    with pytest.raises(ValueError, match="by a string"):
        check(1.2)
