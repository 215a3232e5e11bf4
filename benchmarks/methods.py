"""Every method on one split of concrete, with the default net. Prints a Markdown table.

    python benchmarks/methods.py [NAME ...]

Seconds are of CPU time in this process, so they leave out the C++ compiler's.
"""

import sys
import time
import warnings

from uci_data import load_split

import pyrouq as uq

METHODS = {
    **{name: name for name in ("svi", "flow", "laplace", "map", "ensemble", "dropout", "swag")},
    "laplace, kronecker": uq.Laplace("kronecker"),
    "svi, lowrank": uq.SVI("lowrank"),
    "svi, mixture": uq.SVI("mixture"),
    "svi, fullrank": uq.SVI("fullrank"),
    **{name: name for name in ("sghmc", "sgld", "mclmc", "metropolis", "hmc", "nuts")},
}
CHOICES = ("temperature", "prior_precision_factor", "rate", "learning_rate")


def main(names):
    warnings.simplefilter("ignore", uq.UQWarning)
    x, y, x_test, y_test = load_split("concrete", 0)
    print("| method | NLL | RMSE | 90% coverage | seconds | diagnosis | chosen |")
    print("|---|---|---|---|---|---|---|")
    for name in names or METHODS:
        started = time.process_time()
        fit = uq.fit(uq.BNN(), x, y, method=METHODS[name], seed=0)
        seconds = time.process_time() - started
        scores = uq.score(fit.predict(x_test), y_test, metrics=["nll", "rmse", "coverage_90"])
        chosen = ", ".join(f"{key} {fit.info[key]:g}" for key in CHOICES if key in fit.info)
        cells = [f"{value:.2f}" for value in scores.values()]
        verdict = "ok" if fit.diagnose().ok else "warns"
        print("|", " | ".join([name, *cells, f"{seconds:.0f}", verdict, chosen]), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
