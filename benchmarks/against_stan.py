"""NUTS on posteriordb's posteriors, by pyrouq, CmdStan and NumPyro in one run, in CPU seconds.

    python -m benchmarks.against_stan [NAME ...] [--builds FOLDER]

Each takes 4 × (1,000 + 1,000) draws at its own defaults. pyrouq and NumPyro fit twice: the first
fit compiles, and the second is the warm one. Stan's first fit is its build and its one run.
"""

import argparse
import os
import tempfile
import warnings

import numpy as np
import pandas as pd

import pyrouq as uq
from benchmarks import cmdstan, references
from benchmarks.uci_data import data_folder


def timed(fit):
    started = cmdstan.cpu_seconds()
    return fit(), cmdstan.cpu_seconds() - started


def by_pyrouq(name, data, init, builds):
    model, x, y, _ = references.load(name, data_folder())
    (_, first), (fit, warm) = (
        timed(lambda seed=seed: uq.fit(model, x, y, method="nuts", init=init, seed=seed))
        for seed in (0, 1)
    )
    assert fit.info["backend"] == "native", fit.info["notices"]
    return fit.posterior, first, warm


def by_stan(name, data, init, builds):
    building = cmdstan.build(name, builds)
    draws, seconds = cmdstan.sample(name, builds, data, init, seed=1)
    return draws, building + seconds, seconds


def by_numpyro(name, data, init, builds):
    import jax
    from numpyro import infer

    from benchmarks import numpyro_models

    arrays = {key: np.array(value, dtype=float) for key, value in data.items()}
    start = infer.init_to_value(values={k: np.array(v) for k, v in (init or {}).items()})
    kernel = infer.NUTS(lambda: getattr(numpyro_models, name)(arrays), init_strategy=start)

    # Under one jit, so that the warm fit compiles nothing.
    @jax.jit
    def chain(key):
        mcmc = infer.MCMC(kernel, num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    def fit(seed):
        chains = [chain(key) for key in jax.random.split(jax.random.PRNGKey(seed), 4)]
        return {site: np.stack([one[site] for one in chains]) for site in chains[0]}

    (_, first), (draws, warm) = (timed(lambda seed=seed: fit(seed)) for seed in (0, 1))
    return draws, first, warm


LIBRARIES = {"pyrouq": by_pyrouq, "Stan": by_stan, "NumPyro": by_numpyro}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(references.POSTERIORS))
    parser.add_argument("--builds", help="a folder that keeps Stan's builds, with their times")
    arguments, rows = parser.parse_args(), {}
    warnings.simplefilter("ignore", uq.UQWarning)  # R-hat and ESS are in the table.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PYROUQ_CACHE"] = folder
        for name in arguments.names:
            entry = references.read(name, data_folder())
            given = entry["data"], references.INIT.get(name), arguments.builds or folder
            for library, fit in LIBRARIES.items():
                draws, first, warm = fit(name, *given)
                found = references.compare(draws, pd.DataFrame(entry["reference"]).T)
                rows[name, library] = row = {
                    "first fit": first,
                    "warm fit": warm,
                    "ESS a second": found["ess_bulk"].min() / warm,
                    "R-hat": found["r_hat"].max(),
                    "error in MCSE": found["error_in_mcse"].abs().max(),
                }
                print(name, library, {k: round(float(v), 3) for k, v in row.items()}, flush=True)
    table = pd.DataFrame(rows).T.unstack(sort=False)
    print(table[["first fit", "ESS a second"]].round(1).to_string())
    for peer in ("Stan", "NumPyro"):
        ratios = table["ESS a second", "pyrouq"] / table["ESS a second", peer]
        sooner = (table["first fit", "pyrouq"] < table["first fit", peer]).sum()
        print(
            f"Against {peer}: geometric mean {np.exp(np.log(ratios).mean()):.2f}, least "
            f"{ratios.min():.2f} ({ratios.idxmin()}); first fit sooner on {sooner} of {len(ratios)}"
        )


if __name__ == "__main__":
    main()
