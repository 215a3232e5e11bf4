"""`uq.fit(uq.BNN(), x, y)` on the standard splits of six UCI regression tables.

    python -m benchmarks.uci [SET ...] [--splits N] [--validate] [--method NAME] [--head NAME]

Each fit adds a line to the results file, and a new run does only the fits that are missing.

`score` is the figure to set beside the published ones. It is the NLL, but for a target of whole
numbers the log score of the rounded value: there a density gains without limit by narrowing on a
row that has a copy in training. `score_new_rows` is the same on the test rows that have none.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import pyrouq as uq
from benchmarks.resuming import RESULTS, results
from benchmarks.uci_data import FILES, data_folder, load_split

SPLITS = {"yacht": 20, "energy": 20, "concrete": 20, "wine": 20, "kin8nm": 5, "protein": 2}


def evaluate(name, split, validate, head, method):
    x, y, x_test, y_test = load_split(name, split, validate)
    started = time.process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", uq.UQWarning)  # The count of problems is recorded.
        model = uq.BNN(head=head and getattr(uq.heads, head)())
        fit = uq.fit(model, x, y, method=method, seed=split)
    seconds = time.process_time() - started
    pred = fit.predict(x_test)
    known = set(map(tuple, np.c_[x, y]))
    is_new = np.array([tuple(row) not in known for row in np.c_[x_test, y_test]])
    if (y == y.round()).all():
        scores = -np.log((pred.cdf(y_test + 0.5) - pred.cdf(y_test - 0.5)).values)
    else:
        scores = -pred.log_prob(y_test).values
    return {
        "set": name,
        "split": split,
        "method": fit.info["method"],
        "score": float(scores.mean()),
        "score_new_rows": float(scores[is_new].mean()),
        **uq.score(pred, y_test, metrics=["nll", "rmse", "coverage_90"]),
        "seconds": seconds,
        "problems": len(fit.diagnose().problems),
    }


def summary(fits):
    table = pd.DataFrame(fits).groupby("set", sort=False)
    means = table.mean(numeric_only=True).drop(columns="split")
    means.insert(0, "splits", table.size())
    means.insert(2, "se", table["score"].sem())
    means.insert(3, "worst", table["score"].max())
    means["problems"], means["method"] = table["problems"].sum(), table["method"].first()
    published = pd.read_csv(data_folder() / "uci" / "published.csv").query("metric == 'nll'")
    best = published.groupby("dataset")["mean"].min()
    means["best_published"] = [best[FILES.get(name, name)] for name in means.index]
    return means.round(3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", metavar="SET", help=", ".join(SPLITS))
    parser.add_argument("--splits", type=int, help="at most this many splits of each set")
    parser.add_argument("--validate", action="store_true", help="score on training rows held out")
    parser.add_argument("--method", default="auto", help="such as laplace, flow or svi")
    parser.add_argument("--head", choices=uq.heads.__all__, help="in place of the default")
    parser.add_argument("--results", type=Path, default=RESULTS / "uci_scores.jsonl")
    options = parser.parse_args()
    wanted = [
        (name, split, options.validate, options.head, options.method)
        for name in options.sets or SPLITS
        for split in range(min(SPLITS[name], options.splits or 20))
    ]
    print(summary(list(results(options.results, wanted, evaluate))).to_string())


if __name__ == "__main__":
    main()
