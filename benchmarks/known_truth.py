"""`uq.fit(uq.BNN(), x, y)` where the mean and the noise are known, judged on 2,000 fresh rows.

    python -m benchmarks.known_truth [PROBLEM ...] [--results FILE]

idle      400 rows of 12 normal inputs, the mean 4 sin x₁ + 2 x₂ x₃ + 2 |x₄|, and noise of sd 1
faint     the same with an eighth of that mean
precise   12,000 rows of 15 normal inputs, a smooth mean of sd 1, and noise of sd 0.01
tenth     the same with 1,200 rows
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import pyrouq as uq
from benchmarks.resuming import RESULTS, results

FRESH = 2000


def four_inputs(x):
    return 4 * np.sin(x[:, 0]) + 2 * x[:, 1] * x[:, 2] + 2 * abs(x[:, 3])


def smooth(x):
    a, b, c = (x.reshape(-1, 3, 5).sum(2) / 5**0.5).T
    mean = np.sin(2 * a) + b * c / 2 + np.tanh(x[:, 0] * x[:, 7]) / 2
    return mean / mean.std()


PROBLEMS = {  # The mean, the noise sd, the rows, the inputs, and how many data sets.
    "idle": (four_inputs, 1.0, 400, 12, 5),
    "faint": (lambda x: four_inputs(x) / 8, 1.0, 400, 12, 5),
    "precise": (smooth, 0.01, 12_000, 15, 1),
    "tenth": (smooth, 0.01, 1_200, 15, 1),
}


def evaluate(name, seed):
    function, noise, rows, inputs, _ = PROBLEMS[name]
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows + FRESH, inputs))
    mean = function(x)
    y = mean + noise * rng.normal(size=len(x))
    started = time.process_time()
    fit = uq.fit(uq.BNN(), x[:rows], y[:rows], seed=seed)
    seconds, pred = time.process_time() - started, fit.predict(x[rows:])
    lower, upper = (bound.values for bound in pred.interval(0.9, of="mean"))
    return {
        "problem": name,
        "noise over truth": float(pred.decompose()["aleatoric_var"].mean()) ** 0.5 / noise,
        "mean covered": float(np.mean((lower <= mean[rows:]) & (mean[rows:] <= upper))),
        **uq.score(pred, y[rows:], metrics=["nll", "coverage_90"]),
        "CPU seconds": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", metavar="PROBLEM", help=", ".join(PROBLEMS))
    parser.add_argument("--results", type=Path, default=RESULTS / "known_truth.jsonl")
    options = parser.parse_args()
    names = options.problems or PROBLEMS
    wanted = [(name, seed) for name in names for seed in range(PROBLEMS[name][-1])]
    fits = pd.DataFrame(results(options.results, wanted, evaluate))
    print(fits.groupby("problem", sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
