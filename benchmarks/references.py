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
}


def load(name, folder):
    """The model, x, y, and the reference's summary with a row for each parameter."""
    file, arrange = POSTERIORS[name]
    entry = json.loads(Path(folder, "posteriordb", f"{file}.json").read_text())
    x, y = arrange({key: np.array(value, dtype=float) for key, value in entry["data"].items()})
    model = runpy.run_path(str(Path(__file__).parents[1] / "models" / f"{name}.py"))["model"]
    return model, x, y, pd.DataFrame(entry["reference"]).T


def compare(posterior, reference):
    """For each parameter: the error of the mean, in sds and in standard errors; the sds' ratio."""
    import arviz as az

    rows = {}
    for label, truth in reference.iterrows():
        name, _, place = label.rstrip("]").partition("[")
        draws = posterior[name].values[..., int(place) - 1] if place else posterior[name].values
        ess = float(az.ess(draws))
        error = draws.mean() - truth["mean"]
        combined = np.hypot(np.ravel(az.mcse(draws))[0], truth["sd"] / np.sqrt(truth["ess_bulk"]))
        rows[label] = {
            "error_in_sds": error / truth["sd"],
            "error_in_mcse": error / combined,
            "sd_ratio": draws.std(ddof=1) / truth["sd"],
            "ess_bulk": ess,
            "r_hat": float(az.rhat(draws)),
        }
    return pd.DataFrame(rows).T
