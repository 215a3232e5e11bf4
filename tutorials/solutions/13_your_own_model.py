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
# # Solutions to lesson 13. Writing your own model
#
# The exercises are at the end of [the lesson](../13_your_own_model.ipynb). This notebook runs by
# itself.
#
# ## 1. How far a farm is pooled
#
# The farm's own mean has the precision $n / \sigma^2$, and the population $1 / \tau^2$. A Gaussian
# posterior weighs each by its precision, so the farm's own fields get
#
# $$\frac{n / \sigma^2}{n / \sigma^2 + 1 / \tau^2}.$$

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from course import check

import pyrouq as uq


def own_weight(n, tau, sigma):
    return (n / sigma**2) / (n / sigma**2 + 1 / tau**2)


check("13.1", weight=own_weight)
print({n: round(own_weight(n, 0.5, 0.8), 2) for n in (2, 12)})

# %% [markdown]
# With two fields, a farm learns more from the others than from itself.
#
# ## 2. A slope for each farm
#
# Slopes get a population of their own, just as the levels did.


# %%
def by_farm(name, centre, farms):
    mean = pyro.sample(f"{name}_mean", dist.Normal(centre, 3.0))
    sd = pyro.sample(f"{name}_sd", dist.HalfNormal(1.0))
    with farms:
        return mean + sd * pyro.sample(f"{name}_z", dist.Normal(0.0, 1.0))


def varying(x, y=None):
    farms = pyro.plate("farm", x["n_farm"])
    level, slope = by_farm("level", 5.0, farms), by_farm("slope", 0.0, farms)
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("field", len(x["nitrogen"])):
        mean = level[x["farm"]] + slope[x["farm"]] * x["nitrogen"]
        pyro.sample("crop", dist.Normal(mean, noise), obs=y)


check("13.2", model=varying)

rng = np.random.default_rng(0)
sizes = pd.Series(np.repeat([12, 8, 2], [4, 6, 12]), list("ABCDEFGHIJKLMNOPQRSTUV"))
true_level = pd.Series(rng.normal(6, 0.5, 22), sizes.index)
fields = pd.DataFrame({"farm": sizes.index.repeat(sizes), "nitrogen": rng.normal(size=120)})
crop = true_level[fields["farm"]].values + fields["nitrogen"] + rng.normal(0, 0.8, 120)
nuts = uq.NUTS(draws=4000, target_accept=0.95)
fit = uq.fit(varying, fields, crop, groups="farm", method=nuts, seed=0)
spreads = fit.summary().loc[["level_sd", "slope_sd"]]
print(spreads.round(2).to_string())

# %% [markdown]
# The interval for `level_sd` is clear of zero. That for `slope_sd` reaches almost to zero, so the
# data do not call for different slopes, and indeed we simulated none. Nor do they rule them out: a
# farm with two fields says little about its slope.
#
# ## 3. Ever under 18 m
#
# The question is about a whole path, so count paths.


# %%
def wandering(month, y=None):
    start = pyro.sample("start", dist.Normal(20.0, 5.0))
    step_sd = pyro.sample("step_sd", dist.LogNormal(-1.2, 0.5))
    noise = pyro.sample("noise", dist.LogNormal(-0.7, 0.3))
    with pyro.plate("month", len(month)):
        step = pyro.sample("step", dist.Normal(0.0, 1.0))
        pyro.sample("water", dist.Normal(start + step_sd * step.cumsum(0), noise), obs=y)


rng = np.random.default_rng(2)
past, future = np.split(np.arange(84.0), [60])
water = rng.normal(18 + rng.normal(0, 0.3, 60).cumsum(), 0.5)
well = uq.fit(wandering, past, water, method=uq.NUTS(target_accept=0.99, dense=True), seed=0)

paths = well.forecast(future, seed=0).sample(2000, seed=0).values
low = paths < 18
chance, monthly = low.any(1).mean(), low.mean(0)
check("13.3", paths=paths, chance=chance)

_, ax = plt.subplots(figsize=(7, 3), layout="constrained")
ax.plot(range(1, 25), 1 - (1 - monthly).cumprod(), "--", label="by then, were months independent")
ax.plot(range(1, 25), low.cumsum(1).astype(bool).mean(0), label="by then, from whole paths")
ax.plot(range(1, 25), monthly, ":", label="in that month")
ax.set(xlabel="months ahead", ylabel="chance of a reading under 18 m")
ax.legend()
plt.show()
print(f"The chance is {chance:.0%}")

# %% [markdown]
# It is well above the chance in any one month. It is also well below what independent months would
# give, since low readings come together.
