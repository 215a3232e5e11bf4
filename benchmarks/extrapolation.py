"""Are the default net's intervals honest beyond the range of its inputs?

    python -m benchmarks.extrapolation [--method NAME]

`functions` are draws from a GP plus a line, in 1 to 5 inputs, seen out to twice the data's radius.
Their 90% interval is of the mean. `tables` are UCI tables without the top or bottom quarter of one
column, which is then predicted. Their interval is of y. Each fit is scored as it is, and with its
`extrapolation` site at 0. NLL is for y in sds, and a row counts for at most 10 nats.

The term's two constants were chosen on other functions, and on other columns.
"""

import argparse
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

import pyrouq as uq
from benchmarks.uci_data import load_split

FUNCTIONS, ROWS, FAR_ROWS, FEATURES, WORST = 18, 200, 300, 300, 10
CUTS = {"concrete": (1, 4, 5), "energy": (1, 3), "yacht": (2, 3), "kin8nm": (0, 6), "wine": (1, 10)}


def function(number):
    """x, y, and then inputs beyond x, with their y and its true mean."""
    rng, inputs = np.random.default_rng(number), (1, 2, 5)[number % 3]
    lengthscales = np.exp(rng.uniform(np.log(0.6), np.log(2), inputs)) * inputs**0.5
    frequencies = rng.normal(size=(inputs, FEATURES)) / lengthscales[:, None]
    phases, heights = rng.uniform(0, 2 * np.pi, FEATURES), rng.normal(size=FEATURES)
    slopes = rng.normal(0, 0.3, inputs)

    def mean(x):
        return np.cos(x @ frequencies + phases) @ heights * (2 / FEATURES) ** 0.5 + x @ slopes

    shape = ROWS, inputs
    x = rng.normal(size=shape) if number % 2 else rng.uniform(-(3**0.5), 3**0.5, shape)
    far = rng.normal(size=(FAR_ROWS, inputs))
    radii = np.linalg.norm(x, axis=1).max() * rng.uniform(1, 2, FAR_ROWS)
    far *= (radii / np.linalg.norm(far, axis=1))[:, None]
    sd = 0.2 * mean(x).std()
    return x, rng.normal(mean(x), sd), far, rng.normal(mean(far), sd), mean(far)


def table(name, column):
    """As `function`, with no true mean. An even column loses its top, and an odd one its bottom."""
    x, y = (part.to_numpy() for part in load_split(name, 0)[:2])
    values, rng = x[:, column] * (-1) ** column, np.random.default_rng(column)
    cut = values >= np.quantile(values, 0.75)
    seen, far = (rng.permutation(np.flatnonzero(rows)) for rows in (~cut, cut))
    return x[seen[:ROWS]], y[seen[:ROWS]], x[far[:FAR_ROWS]], y[far[:FAR_ROWS]], None


def scores(fit, y, far, y_far, mean):
    pred = fit.predict(far, draws=200)
    lower, upper = pred.interval(0.9) if mean is None else pred.interval(0.9, of="mean")
    truth = y_far if mean is None else mean
    nll = np.minimum(-pred.log_prob(y_far).values - np.log(y.std()), WORST)
    return {"held": np.mean((lower.values <= truth) & (truth <= upper.values)), "NLL": nll.mean()}


def without_term(fit):
    samples = fit.draws.samples | {"extrapolation": 0 * fit.draws.samples["extrapolation"]}
    return replace(fit, draws=replace(fit.draws, samples=samples))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--method", default="auto")
    method = parser.parse_args().method
    warnings.simplefilter("ignore", uq.UQWarning)
    problems = [("functions", function(number)) for number in range(FUNCTIONS)]
    problems += [("tables", table(name, at)) for name, columns in CUTS.items() for at in columns]
    lines = []
    for kind, (x, y, *far) in problems:
        model = uq.BNN(head=uq.heads.Heteroscedastic())
        fit = uq.fit(model, x, y, method=method, seed=0, progress=False)
        for term, one in (("with", fit), ("without", without_term(fit))):
            lines.append({"problems": kind, "term": term} | scores(one, y, *far))
    found = pd.DataFrame(lines).assign(**{"share with held under 0.6": lambda d: d.held < 0.6})
    print(found.groupby(["problems", "term"]).mean().to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
