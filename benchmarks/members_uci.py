"""MC dropout and deep ensembles on the UCI splits, beside the published figures.

    python benchmarks/members_uci.py [SET ...] [--splits N] [--validate] [--results FILE]

Both use the papers' net, one layer of 50 ReLUs. Whatever is tuned is tuned on training rows. Each
fit adds a line to the results file, and a new run does only the fits that are missing.
"""

import argparse
import time
import warnings
from pathlib import Path

import pandas as pd
from resuming import RESULTS, results
from uci_data import data_folder, load_split

import pyrouq as uq

SETS = ("yacht", "energy", "concrete")
NET = {"hidden": (50,), "activation": "relu"}
RUNS = {  # Under their names in published.csv.
    "Deep ensemble (Lakshminarayanan 2017)": (uq.BNN(**NET), uq.Ensemble(5)),
    "MC dropout, tuned (grid search, 2018)": (
        uq.BNN(**NET, head=uq.heads.Gaussian()),
        uq.Dropout((0.005, 0.02, 0.06), steps=6000),
    ),
}


def evaluate(name, label, split, validate):
    x, y, x_test, y_test = load_split(name, split, validate)
    (model, method), started = RUNS[label], time.process_time()
    fit = uq.fit(model, x, y, method=method, seed=split)
    seconds = time.process_time() - started
    scores = uq.score(fit.predict(x_test), y_test, metrics=["nll", "rmse", "coverage_90"])
    return {**scores, "seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", metavar="SET", help=", ".join(SETS))
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--validate", action="store_true", help="score on training rows held out")
    parser.add_argument("--results", type=Path, default=RESULTS / "members_uci.jsonl")
    options = parser.parse_args()
    warnings.simplefilter("ignore", uq.UQWarning)
    published = pd.read_csv(data_folder() / "uci" / "published.csv").query("metric == 'nll'")
    published = published.set_index(["dataset", "method"])["mean"]
    for name in options.sets or SETS:
        for label in RUNS:
            jobs = [(name, label, split, options.validate) for split in range(options.splits)]
            table = pd.DataFrame(results(options.results, jobs, evaluate))
            mean, error, theirs = table.mean(), table.nll.sem(), published[name, label]
            verdict = "no worse" if mean.nll - 2 * error <= theirs else "WORSE"
            print(
                f"{name}, {label}: NLL {mean.nll:.2f} ± {error:.2f} against {theirs}, {verdict}; "
                f"worst split {table.nll.max():.2f}, RMSE {mean.rmse:.2f}, 90% coverage "
                f"{mean.coverage_90:.2f}, {mean.seconds:.1f} CPU seconds a fit",
                flush=True,
            )


if __name__ == "__main__":
    main()
