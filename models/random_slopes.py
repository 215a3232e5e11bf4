"""Reaction times over days of short sleep: each subject has a level and a slope, which correlate.

    y ~ Normal(level[subject] + slope[subject] × day, σ),  (level, slope) ~ Normal(μ, D Ω D),

with an LKJ prior on the correlations Ω, as in lme4's ``y ~ day + (day | subject)``. The effects are
written centred. If NUTS diverges on that, it samples them non-centred, under the same names.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

SUBJECTS = 18


def model(x, y=None):
    centre = pyro.sample("centre", dist.Normal(torch.tensor([250.0, 0.0]), 100.0).to_event(1))
    spread = pyro.sample("spread", dist.HalfNormal(torch.tensor([50.0, 20.0])).to_event(1))
    root = pyro.sample("root", dist.LKJCholesky(2, 2.0))
    pyro.deterministic("correlation", root[1, 0])
    noise_sd = pyro.sample("noise_sd", dist.HalfNormal(50.0))
    with pyro.plate("subject", SUBJECTS):
        population = dist.MultivariateNormal(centre, scale_tril=spread[:, None] * root)
        effects = pyro.sample("effects", population)
    level, slope = effects[x["subject"]].unbind(-1)
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(level + slope * x["day"], noise_sd), obs=y)


def simulate(n=180, seed=0):
    """Levels are 250 ± 25 and slopes 10 ± 6, with a correlation of 0.5."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(SUBJECTS, 2))
    noise = np.linalg.qr(noise - noise.mean(0))[0] * SUBJECTS**0.5  # So few would stray far.
    effects = [250, 10] + noise @ np.linalg.cholesky([[625, 75], [75, 36]]).T
    day, subject = np.divmod(np.arange(n), SUBJECTS)
    y = effects[subject, 0] + effects[subject, 1] * day + 25 * rng.normal(size=n)
    return pd.DataFrame({"subject": subject, "day": day, "y": y})


if __name__ == "__main__":
    import pyrouq as uq

    table = simulate()
    method = uq.NUTS(target_accept=0.95)
    fit = uq.fit(model, table[["subject", "day"]], table["y"], method=method, seed=0)
    result = fit.summary().filter(regex="^(centre|spread|correlation|noise_sd)", axis=0)
    print(fit.diagnose(), result.round(2), sep="\n\n")
