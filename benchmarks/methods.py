"""Every method on one split of concrete, with the default net. Prints a Markdown table.

    python benchmarks/methods.py [NAME ...] [--results FILE]

Each fit adds a line to the results file, and a new run does only the fits that are missing.
Seconds are of CPU time in this process, so they leave out the C++ compiler's.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

from resuming import RESULTS, results
from uci_data import load_split

import pyrouq as uq
from pyrouq.inference.registry import NAMED

GUIDES, FORMS = ("lowrank", "fullrank", "mixture"), ("kronecker", "diagonal")
METHODS = NAMED | {n: uq.SVI(n) for n in GUIDES} | {n: uq.Laplace(n) for n in FORMS}
CHOICES = {
    "temperature": "KL weight {:g}",
    "prior_precision_factor": "prior precision × {:.3g}",
    "steps": "{:,} steps",
    "rate": "rate {:g}",
    "learning_rate": "learning rate {:g}",
    "noise_shift": "noise shift {:.2g}",
}
COLUMNS = ("Method", "NLL", "RMSE", "90% coverage", "CPU seconds", "Diagnosis", "Chosen")


def evaluate(name):
    x, y, x_test, y_test = load_split("concrete", 0)
    started = time.process_time()
    fit = uq.fit(uq.BNN(), x, y, method=METHODS[name], seed=0)
    seconds = time.process_time() - started
    print(f"{name}: {seconds:.0f} s", file=sys.stderr, flush=True)
    return {
        "name": name,
        **uq.score(fit.predict(x_test), y_test, metrics=["nll", "rmse", "coverage_90"]),
        "seconds": seconds,
        "ok": fit.diagnose().ok,
        "chosen": [text.format(fit.info[key]) for key, text in CHOICES.items() if key in fit.info],
    }


def cells(result):
    name = result["name"]
    return [
        f'`"{name}"`' if name in NAMED else f'`{type(METHODS[name]).__name__}("{name}")`',
        *(f"{result[score]:.2f}" for score in ("nll", "rmse", "coverage_90")),
        f"{result['seconds']:.0f}",
        "passes" if result["ok"] else "warns",
        ", ".join(result["chosen"]),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(METHODS))
    parser.add_argument("--results", type=Path, default=RESULTS / "methods.jsonl")
    options = parser.parse_args()
    if unknown := set(options.names) - METHODS.keys():
        parser.error(f"no method {min(unknown)!r}: give any of {', '.join(METHODS)}")
    warnings.simplefilter("ignore", uq.UQWarning)
    found = results(options.results, [(name,) for name in options.names or METHODS], evaluate)
    rows = [cells(result) for result in sorted(found, key=lambda result: result["nll"])]
    for row in [COLUMNS, ["---"] * len(COLUMNS), *rows]:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
