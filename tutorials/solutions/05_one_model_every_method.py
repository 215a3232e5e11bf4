# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Solutions to lesson 5. When can an approximation be trusted?
#
# The exercises are at the end of [the lesson](../05_one_model_every_method.ipynb). This notebook
# runs by itself.
#
# ## 1. How much mean-field misses

# %%
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
from course import check

import pyrouq as uq

rng = np.random.default_rng(0)
x = np.linspace(0.05, 0.6, 12)
y = x / (1 + x) + 0.05 * rng.normal(size=12)


def enzyme(x, y=None):
    top = pyro.sample("log_v", dist.Normal(0.0, 1.0)).exp()
    half = pyro.sample("log_k", dist.Normal(0.0, 1.0)).exp()
    with pyro.plate("row", len(x)):
        pyro.sample("rate", dist.Normal(top * x / (half + x), 0.05), obs=y)


reference = uq.fit(enzyme, x, y, method=uq.NUTS(target_accept=0.95), seed=0).posterior


def sd_share(rho):
    return np.sqrt(1 - rho**2)


def share_of_sd(guide):
    posterior = uq.fit(enzyme, x, y, method=uq.SVI(guide), seed=0).posterior
    return float(posterior["log_v"].std() / reference["log_v"].std())


rho = np.corrcoef(reference["log_v"].values.ravel(), reference["log_k"].values.ravel())[0, 1]
predicted, found = sd_share(rho), share_of_sd("meanfield")
print(f"Correlation {rho:.3f}, so we expect {predicted:.2f}. Mean-field has {found:.2f}.")
check("5.1", share=sd_share)

# %% [markdown]
# The rule gives the right order of size. It errs on the high side, since the ridge's bend lowers
# the correlation without making it any thicker. In effect, mean-field reports the sd of one
# parameter *if the other were known*.
#
# ## 2. The step size of Metropolis
#
# The warnings are part of the answer.

# %%
ess = {}
_, axes = plt.subplots(1, 3, figsize=(10, 2.8), sharey=True, layout="constrained")
for ax, step in zip(axes, (0.005, 0.2, 10.0), strict=True):
    fit = uq.fit(enzyme, x, y, method=uq.Metropolis(step_size=step), seed=0)
    ess[step] = fit.diagnose().table["smallest bulk ESS"]
    ax.plot(fit.posterior["log_v"].values.T, lw=0.6)
    ax.set(title=f"step {step:g}: {ess[step]} effective draws", xlabel="draw", ylabel="log V")
plt.show()
check("5.2", ess=list(ess.values()))

# %% [markdown]
# Tiny steps are accepted, and go nowhere. Huge steps nearly all land off the ridge, so the chain
# stands still. The middle one is best, and still gets few effective draws from 4,000, since a round
# proposal suits a thin ridge badly. Left to itself, `uq.Metropolis` learns the proposal's shape in
# warm-up.
#
# ## 3. Better data

# %%
x = np.linspace(0.05, 8, 12)
y = x / (1 + x) + 0.05 * rng.normal(size=12)
reference = uq.fit(enzyme, x, y, seed=0).posterior
tilted = share_of_sd("fullrank")
print(f"Full-rank has {tilted:.2f} of the sd")
check("5.3", share=tilted)

# %% [markdown]
# Nearly all of it. The curve now levels off within the data, so both parameters are pinned down,
# and the posterior is close to a Gaussian. Whether an approximation can be trusted depends on the
# data as much as on the model.
