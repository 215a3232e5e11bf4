"""Patients in clinics: each clinic has its own level and slope, drawn from one population.

    y ~ Normal(level[clinic] + slope[clinic] × dose, σ),  level ~ Normal(μ, τ), and slope alike.

A clinic with few patients borrows strength from the others. With ``groups="clinic"``, as in the
script below, `uq.fit` codes the labels, and a clinic that it has not seen is drawn from the
population. The command line uses `prepare`, which knows only the clinics in CLINICS.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

CLINICS = list("ABCDEFGHIJKL")


def prepare(table):
    """The x that ``groups="clinic"`` makes."""
    codes = np.array([CLINICS.index(name) for name in table["clinic"]])
    return {"dose": table["dose"], "clinic": codes, "n_clinic": len(CLINICS)}


def by_clinic(name, clinics):
    centre = pyro.sample(f"{name}_mean", dist.Normal(0.0, 5.0))
    spread = pyro.sample(f"{name}_sd", dist.HalfNormal(2.0))
    with clinics:
        # Non-centred, which suits groups that each say little about their own value.
        z = pyro.sample(f"{name}_z", dist.Normal(0.0, 1.0))
        return pyro.deterministic(name, centre + spread * z, event_dim=0)


def model(x, y=None):
    clinics = pyro.plate("clinic", x["n_clinic"])
    level, slope = by_clinic("level", clinics), by_clinic("slope", clinics)
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(2.0))
    with pyro.plate("patient", len(x["dose"])):
        mean = level[x["clinic"]] + slope[x["clinic"]] * x["dose"]
        pyro.sample("y", dist.Normal(mean, noise_sd), obs=y)


def simulate(n=150, seed=0):
    """Levels are 3 ± 1 and slopes 2 ± 0.5. Clinic A is the largest, and L the smallest."""
    rng = np.random.default_rng(seed)
    sizes = np.linspace(8, 1, len(CLINICS))
    level, slope = rng.normal(3, 1, len(CLINICS)), rng.normal(2, 0.5, len(CLINICS))
    clinic, dose = rng.choice(len(CLINICS), n, p=sizes / sizes.sum()), rng.normal(size=n)
    y = level[clinic] + slope[clinic] * dose + rng.normal(size=n)
    return pd.DataFrame({"clinic": np.array(CLINICS)[clinic], "dose": dose, "y": y})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    method = uq.NUTS(target_accept=0.95)
    fit = uq.fit(model, table.drop(columns="y"), table["y"], groups="clinic", method=method, seed=0)
    new = pd.DataFrame({"clinic": ["A", "L", "Z"], "dose": 1.0}, index=["large", "small", "new"])
    result = fit.predict(new).to_dataframe()
    print(fit.diagnose(), result.round(3).to_string(), sep="\n\n")
