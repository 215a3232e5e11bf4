"""Does the default BNN recover the known truth of each toy problem, and pick out real inputs?

    python benchmarks/toys.py [--quick] [NAME ...]

Each toy is fitted on 2,000 rows and judged on 1,000 others. Exits with 1 if a target is missed,
as it is on the gamma classes: docs/benchmarks.md says why.
"""

import argparse
import sys
import warnings
from functools import partial

import numpy as np

import pyrouq as uq
from pyrouq.errors import DiagnosisWarning

datasets, heads = uq.datasets, uq.heads


def fitted(make, method, head=None, **settings):
    train, test = make(2000, seed=0), make(1000, seed=1)
    fit = uq.fit(uq.BNN(head=head, **settings), train.x, train.y, method=method, seed=0)
    return fit, fit.predict(test.x, draws=200), test


def sd_error(pred, test):
    sd = np.sqrt(pred.decompose().aleatoric_var.values)
    return "mean |aleatoric sd / true − 1|", np.abs(sd / test.truth().sd - 1).mean(), "<", 0.15


def noise(make, head=None):
    return lambda method: [sd_error(*fitted(make, method, head)[1:])]


def entropy(make, **settings):
    def run(method):
        _, pred, test = fitted(make, method, **settings)
        errors = pred.decompose().aleatoric_entropy.values - test.truth().entropy
        return [
            ("|mean aleatoric entropy − exact|, nats", abs(errors.mean()), "<", 0.05),
            ("mean |aleatoric entropy − exact|, nats", np.abs(errors).mean(), "<", 0.05),
        ]

    return run


def bimodal(method):
    fit, pred, test = fitted(datasets.bimodal_inverse, method, heads.Mixture())
    x, grid = np.linspace(0.2, 0.8, 7), np.linspace(-1.2, 1.2, 241)
    wide = fit.predict(x.repeat(len(grid)), draws=200)
    density = wide.log_prob(np.tile(grid, len(x))).values.reshape(len(x), -1)
    found = np.stack([grid[density[:, :120].argmax(1)], grid[121 + density[:, 121:].argmax(1)]], 1)
    share = fit.predict(x, draws=200).cdf(0.0).values
    return [
        sd_error(pred, test),
        ("largest error in a mode", np.abs(found - test.truth(x).modes).max(), "<", 0.05),
        ("largest error in a mode's mass", np.abs(share - 0.5).max(), "<", 0.1),
    ]


def position(method):
    _, pred, test = fitted(datasets.correlated_position, method, heads.MultivariateGaussian())
    found = pred.draws["correlation"].values[..., 0, 1].mean(0)
    error = np.abs(found - test.truth().correlation).mean()
    return [sd_error(pred, test), ("mean |correlation − true|", error, "<", 0.1)]


def circle(method):
    fit, pred, test = fitted(datasets.circle, method)
    on, inside, outside = (
        fit.predict(radius * test.x, draws=200).decompose().epistemic_var.mean().item()
        for radius in (1, 0.5, 1.5)
    )
    return [
        sd_error(pred, test),
        ("epistemic variance at radius 0.5 over 1", inside / on, ">", 2),
        ("epistemic variance at radius 1.5 over 1", outside / on, ">", 2),
    ]


def relevance(prior):
    def run(method):
        rng = np.random.default_rng(0)
        x, real = rng.normal(size=(300, 30)), [4, 11, 23]
        a, b, c = x[:, real].T
        y = np.sin(1.5 * a) + 0.5 * b**2 + 0.7 * c + 0.2 * rng.normal(size=300)
        fit = uq.fit(uq.BNN(prior=prior, head=heads.Gaussian()), x, y, method=method, seed=0)
        scales = fit.posterior["0.weight_scale"].mean(("chain", "draw")).values
        gap = scales[real].min() / np.delete(scales, real).max()
        return [("least scale of 3 real inputs over greatest of 27 others", gap, ">", 1)]

    return run


PROBLEMS = {
    "changing_noise": noise(datasets.changing_noise),
    "dice": noise(datasets.dice),
    "circle": circle,
    "bimodal_inverse": bimodal,
    "correlated_position": position,
    "gamma_proportions": noise(datasets.gamma_proportions, heads.Proportions()),
    "hidden_variable": entropy(datasets.hidden_variable),
    "hidden_variable_revealed": entropy(partial(datasets.hidden_variable, reveal=True)),
    "four_gaussians": entropy(datasets.four_gaussians),
    "gamma_classes": entropy(datasets.gamma_classes),
    "gamma_hierarchical": entropy(datasets.gamma_classes, prior=uq.priors.Hierarchical()),
    # The truth is a linear softmax, so this is as near as 2,000 labels let a classifier come.
    "gamma_linear": entropy(datasets.gamma_classes, prior=uq.priors.Hierarchical(), hidden=[]),
    "horseshoe": relevance(uq.priors.Horseshoe()),
    "ard": relevance(uq.priors.ARD()),
}
QUICK = uq.MCLMC(chains=2, draws=50, thin=30)


def met(value, sign, target):
    return value < target if sign == "<" else value > target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROBLEMS))
    parser.add_argument("--quick", action="store_true", help="two short chains")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DiagnosisWarning)
    missed = 0
    for name in arguments.names or PROBLEMS:
        for what, value, sign, target in PROBLEMS[name](QUICK if arguments.quick else "auto"):
            missed += not (ok := met(value, sign, target))
            print(
                f"{name:25} {what:56} {value:8.3f} {sign} {target}", "MISSED" * (not ok), flush=True
            )
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
