"""How often a net's effects and contrasts hold the truth, and what an effect costs.

python benchmarks/effects.py coverage [--sets 20] [--quick]
python benchmarks/effects.py cost [--quick]
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd

import pyrouq as uq

DOSES = np.linspace(-1.5, 1.5, 7)


def truth(x: pd.DataFrame) -> pd.Series:
    return np.sin(1.5 * x.dose) + 0.5 * x.age + (x.arm == "drug") * (0.6 + 0.3 * x.dose)


def simulate(rows: int, seed: int) -> tuple[pd.DataFrame, pd.Series]:
    """A curve, an interaction, a correlated input and an idle one."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"dose": rng.uniform(-2, 2, rows), "idle": rng.normal(size=rows)})
    x["age"], x["arm"] = 0.4 * x.dose + rng.normal(size=rows), rng.choice(["drug", "none"], rows)
    return x, truth(x) + 0.5 * rng.normal(size=rows)


def coverage(sets: int, method: object) -> pd.DataFrame:
    """For each data set, the share of its 90% intervals that hold the true value."""
    records = []
    for seed in range(sets):
        x, y = simulate(150, seed)
        fit = uq.fit(uq.BNN(), x, y, method=method, seed=seed)

        def true(x: pd.DataFrame = x, **values: object) -> float:
            return truth(x.assign(**values)).mean()

        asked = {
            "effect of dose": (fit.effect("dose", DOSES), [true(dose=v) for v in DOSES]),
            "contrast of dose": (fit.contrast("dose", 1, -1), true(dose=1) - true(dose=-1)),
            "contrast of arm": (
                fit.contrast("arm", "drug", "none"),
                true(arm="drug") - true(arm="none"),
            ),
        }
        records.append({k: ((t.lower <= v) & (t.upper >= v)).mean() for k, (t, v) in asked.items()})
        print(seed, records[-1], flush=True)
    return pd.DataFrame(records)


def cost(method: object) -> None:
    fit = uq.fit(uq.BNN(), *simulate(2000, 0), method=method, seed=0)
    started = time.process_time()
    found = fit.effect("dose")
    print(f"{fit}: an effect over {len(found)} values, {time.process_time() - started:.1f} CPU s")
    x = fit.inputs.table
    exact = [fit.predict(x.assign(dose=v)).draws["mean"].mean("row") for v in found.index[[0, -1]]]
    ends = np.quantile(exact, [0.05, 0.95], 1).T
    error = np.abs(found.iloc[[0, -1], 1:] - ends).max(axis=1) / np.ptp(ends, 1)
    print(f"Against all draws on all rows, its ends are off by {error.max():.1%} of the width")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["coverage", "cost"])
    parser.add_argument("--sets", type=int, default=20)
    parser.add_argument("--quick", action="store_true", help="shorter chains than the default's")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", uq.UQWarning)
    if arguments.what == "cost":
        cost(uq.MCLMC(warmup=200, thin=3) if arguments.quick else "auto")
    else:
        quick = uq.MCLMC(chains=4, draws=100, warmup=1000, thin=10)
        print(coverage(arguments.sets, quick if arguments.quick else "auto").mean().round(3))


if __name__ == "__main__":
    main()
