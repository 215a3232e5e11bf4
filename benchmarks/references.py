"""The reference posteriors of posteriordb, with the gallery's models for them."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd

# For each file of models/: posteriordb's name, and its data as (x, y).
POSTERIORS = {
    "eight_schools": ("eight_schools-eight_schools_noncentered", lambda d: (d["sigma"], d["y"])),
    "kidiq": ("kidiq-kidscore_momiq", lambda d: (d["mom_iq"], d["kid_score"])),
    "earnings": (
        "earnings-logearn_height_male",
        lambda d: ({"height": d["height"], "male": d["male"]}, np.log(d["earn"])),
    ),
    "garch": ("garch-garch11", lambda d: (float(d["sigma1"]), d["y"])),
    "gp_regression": ("gp_pois_regr-gp_regr", lambda d: (d["x"], d["y"])),
    "gp_poisson": ("gp_pois_regr-gp_pois_regr", lambda d: (d["x"], d["k"])),
    "kilpisjarvi": ("kilpisjarvi_mod-kilpisjarvi", lambda d: (d["x"], d["y"])),
    "hidden_markov": (
        "bball_drive_event_0-hmm_drive_0",
        lambda d: (np.column_stack([d["u"], d["v"]]), None),
    ),
    "lotka_volterra": (
        "hudson_lynx_hare-lotka_volterra",
        lambda d: (np.r_[0, d["ts"]], np.vstack([d["y_init"], d["y"]])),
    ),
}
QUICK = ["eight_schools", "kidiq", "earnings", "garch", "gp_regression", "gp_poisson"]
"""Those on which the samplers with no accept step are measured too."""

# From random starts, a chain may settle in a minor mode of these. The values are rough guesses: the
# rates are on either side of one over the data's means, theta is its prior's centre, and
# z_init is the first count.
INIT = {
    "hidden_markov": {"phi": [1.5, 4.0], "lambda": [0.02, 0.05]},
    "lotka_volterra": {"theta": [1.0, 0.05, 1.0, 0.05], "z_init": [30.0, 4.0]},
}


def read(name, folder):
    """posteriordb's entry, with its "data" and its "reference"."""
    return json.loads(Path(folder, "posteriordb", f"{POSTERIORS[name][0]}.json").read_text())


def load(name, folder):
    """The model, x, y, and the reference's summary with a row for each parameter."""
    entry, arrange = read(name, folder), POSTERIORS[name][1]
    x, y = arrange({key: np.array(value, dtype=float) for key, value in entry["data"].items()})
    model = runpy.run_path(str(Path(__file__).parents[1] / "models" / f"{name}.py"))["model"]
    return model, x, y, pd.DataFrame(entry["reference"]).T


def compare(posterior, reference):
    """For each parameter: the error of the mean, in sds and in standard errors; the sds' ratio."""
    import arviz as az

    rows = {}
    for label, truth in reference.iterrows():
        name, _, place = label.rstrip("]").partition("[")
        draws = np.asarray(posterior[name])[..., int(place) - 1 if place else slice(None)]
        ess = float(az.ess(draws))
        error = draws.mean() - truth["mean"]
        # Where it gives no ESS, the reference's draws are thinned to be nearly independent.
        effective = truth["ess_bulk" if "ess_bulk" in truth else "n_draws"]
        combined = np.hypot(np.ravel(az.mcse(draws))[0], truth["sd"] / np.sqrt(effective))
        rows[label] = {
            "error_in_sds": error / truth["sd"],
            "error_in_mcse": error / combined,
            "sd_ratio": draws.std(ddof=1) / truth["sd"],
            "ess_bulk": ess,
            "r_hat": float(az.rhat(draws)),
        }
    return pd.DataFrame(rows).T
