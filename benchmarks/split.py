"""Is each method's split into noise and ignorance right, and if not, does its diagnosis say so?

    python benchmarks/split.py [METHOD ...] [--problems NAME ...] [--sets 5] [--tuning]

Each problem has a known mean and noise, and 240 rows. For each method, averaged over data sets:

    noise    the aleatoric sd over its truth; for classes, the aleatoric entropy
    near     how often the 90% interval of the mean holds the true mean, among the data
    away     the same, in a gap or beyond the data
    excess   NLL on new rows, less that of the true model
    spread   the median epistemic sd away from the data, over the sampler's

Defaults are chosen on the problems of --tuning, and reported on the others. Each fit adds a line
to the results file, and a new run does only the fits that are missing.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from resuming import RESULTS, results
from scipy import special, stats

import pyrouq as uq

ROWS, NEW_ROWS, AWAY_ROWS = 240, 600, 200
METHODS = ("mclmc", "laplace", "ensemble", "flow", "svi", "swag", "dropout", "stacked")


class Problem(NamedTuple):
    """`near` and `away` draw inputs. With no `sd`, `mean` is the logit of the second class."""

    near: Callable
    away: Callable
    mean: Callable
    sd: Callable | float | None
    copies: int = 1


def between(low, high):
    """One input, whose size is from `low` to `high`, on either side of zero."""
    return lambda rng, n: rng.uniform(low, high, (n, 1)) * rng.choice([-1, 1], (n, 1))


def cube(half_width, inputs):
    return lambda rng, n: rng.uniform(-half_width, half_width, (n, inputs))


def normal(sd, inputs):
    return lambda rng, n: rng.normal(0, sd, (n, inputs))


def ring(radius):
    def draw(rng, n):
        angle = rng.uniform(0, 2 * np.pi, n)
        return radius * np.column_stack([np.cos(angle), np.sin(angle)])

    return draw


def friedman(x):
    a, b, c, d, e = x[:5] + 0.5
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


PROBLEMS = {
    "sine": Problem(between(0, 2), between(5.5, 6.5), lambda x: np.sin(2 * x[0]), 0.1),
    "gap": Problem(between(0.6, 3), between(0, 0.5), lambda x: np.sin(3 * x[0]) + x[0] / 3, 0.15),
    "idle inputs": Problem(cube(0.5, 10), cube(0.75, 10), friedman, 1.0),
    "faint signal": Problem(
        normal(1, 10), normal(1.7, 10), lambda x: 0.4 * np.sin(x[0]) + 0.3 * x[1] - 0.2 * x[2], 1.0
    ),
    "changing noise": Problem(
        between(0, 3), between(3.3, 4), lambda x: x[0] * np.cos(x[0]), lambda x: 0.4 + 0.1 * x[0]
    ),
    "classes": Problem(normal(1, 2), ring(3.5), lambda x: 2 * np.sin(1.5 * x[0]) + x[1], None),
    "repeated rows": Problem(normal(1, 2), ring(3.5), lambda x: np.sin(x[0]) + x[1] / 2, 0.3, 3),
}
TUNING = {
    "bump": Problem(between(0, 2), between(4, 6), lambda x: np.exp(-2 * x[0] ** 2), 0.05),
    "chirp": Problem(
        between(0.5, 2.5),
        between(0, 0.4),
        lambda x: np.cos(x[0] * (x[0] + 2.5)),
        lambda x: 0.1 + 0.05 * np.abs(x[0]),
    ),
    "product": Problem(
        normal(1, 10), normal(1.6, 10), lambda x: x[0] * x[1] + 2 * np.tanh(x[2]) + x[3], 0.5
    ),
    "whisper": Problem(
        cube(1.7, 10), cube(2.7, 10), lambda x: 0.35 * x[0] + 0.3 * np.abs(x[1]) + 0.1 * x[2], 1.0
    ),
    "saddle": Problem(normal(1, 2), ring(3.5), lambda x: 1.5 * x[0] * x[1] + 0.5, None),
}


def truth(problem, x):
    """The mean of y, and its distribution."""
    mean = problem.mean(x.T)
    if problem.sd is None:
        return special.expit(mean), stats.bernoulli(special.expit(mean))
    return mean, stats.norm(mean, problem.sd(x.T) if callable(problem.sd) else problem.sd)


def band(pred):
    """The 90% interval of the mean, and the epistemic sd."""
    if not pred.classes:
        lower, upper = pred.interval(0.9, of="mean")
        return lower.values, upper.values, np.sqrt(pred.decompose().epistemic_var.values)
    chances = pred.draws["probs"].values[..., 1]
    return *np.quantile(chances, [0.05, 0.95], 0, method="hazen"), chances.std(0)


def sample(name, number):
    """The problem, its training rows, new rows like them, and inputs away from them."""
    problem, rng = (PROBLEMS | TUNING)[name], np.random.default_rng(number)
    x, x_new = problem.near(rng, ROWS // problem.copies), problem.near(rng, NEW_ROWS)
    y, y_new = (truth(problem, rows)[1].rvs(random_state=rng) for rows in (x, x_new))
    if problem.sd is None:
        y, y_new = y == 1, y_new == 1
    copied = x.repeat(problem.copies, 0), y.repeat(problem.copies)
    return problem, copied, (x_new, y_new), problem.away(rng, AWAY_ROWS)


def measured(fit, problem, new, x_away):
    x, y = new
    near, away = fit.predict(x, draws=200), fit.predict(x_away, draws=200)
    law, parts, bands = truth(problem, x)[1], near.decompose(), (band(near), band(away))
    if problem.sd is None:
        noise, best = parts.aleatoric_entropy.values.mean() / law.entropy().mean(), law.logpmf(y)
    else:
        noise, best = np.sqrt(parts.aleatoric_var.values).mean() / law.std().mean(), law.logpdf(y)
    means = truth(problem, x)[0], truth(problem, x_away)[0]
    held = [np.mean((b[0] <= m) & (m <= b[1])) for b, m in zip(bands, means, strict=True)]
    return {
        "noise": float(noise),
        "near": float(held[0]),
        "away": float(held[1]),
        "excess": float(np.mean(best - near.log_prob(y).values)),
        "spread": float(np.median(bands[1][2])),
    }


def evaluate(name, number, method):
    problem, (x, y), new, x_away = sample(name, number)
    model, by = (uq.StackedGP(), "svi") if method == "stacked" else (uq.BNN(), method)
    started = time.process_time()
    fit = uq.fit(model, x, y, method=by, seed=number, progress=False)
    seconds = time.process_time() - started
    print(f"{name} {number} {method}: {seconds:.1f} s", file=sys.stderr, flush=True)
    which = {"problem": name, "set": number, "method": method, "seconds": seconds}
    return which | measured(fit, problem, new, x_away) | {"flagged": not fit.diagnose().ok}


def report(fits):
    sampler = fits[fits.method == "mclmc"].set_index(["problem", "set"]).spread
    fits["spread"] /= sampler.reindex(pd.MultiIndex.from_frame(fits[["problem", "set"]])).values
    table = fits.drop(columns="set").groupby(["method", "problem"], sort=False).mean()
    print(table.to_string(float_format="{:.2f}".format))
    wrong = ~fits.noise.between(0.67, 1.5) | (fits.near < 0.55) | (fits.spread < 1 / 3)
    right = fits.noise.between(0.8, 1.25) & (fits.near >= 0.75) & (fits.away >= 0.6)
    right &= (fits.excess <= 0.15) & ~wrong
    for label, chosen in (("wrong", wrong), ("right", right)):
        counts = fits[chosen].groupby("method", sort=False).flagged.agg(["sum", "size"])
        each = ", ".join(f"{name} {row['sum']}/{row['size']}" for name, row in counts.iterrows())
        print(f"Flagged, of the fits that are {label}: {each or 'there are none'}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("methods", nargs="*", metavar="METHOD", help=", ".join(METHODS))
    parser.add_argument("--problems", nargs="+", choices=[*PROBLEMS, *TUNING])
    parser.add_argument("--sets", type=int, default=5, help="data sets of each problem")
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--results", type=Path, default=RESULTS / "split.jsonl")
    options = parser.parse_args()
    warnings.simplefilter("ignore", uq.UQWarning)
    names = options.problems or (TUNING if options.tuning else PROBLEMS)
    methods = options.methods or METHODS
    jobs = [(n, number, m) for number in range(options.sets) for m in methods for n in names]
    report(pd.DataFrame(results(options.results, jobs, evaluate)))


if __name__ == "__main__":
    main()
