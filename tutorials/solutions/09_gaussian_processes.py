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
# # Solutions to lesson 9. Gaussian processes
#
# The exercises are at the end of [the lesson](../09_gaussian_processes.ipynb). This notebook runs
# by itself.
#
# ## 1. A design that needs no results
#
# The mean is linear in $y$, and the variance has no $y$ in it. With a fixed kernel, the uncertainty
# depends only on where you measured. So the whole design could be planned before the first run.
# Results matter only through what they teach about the kernel, or where the criterion uses the
# mean, as in exercise 3.

# %%
import matplotlib.pyplot as plt
import numpy as np
from course import check

import pyrouq as uq

check("9.1", mean=2, variance=1)

# %% [markdown]
# ## 2. A kernel that knows the season
#
# A sum of kernels is the prior for a sum of functions.

# %%
year = np.arange(104) / 8
level = 0.3 * year + np.sin(2 * np.pi * year) + 0.2 * np.random.default_rng(0).normal(size=104)
past = year < 10
models = {
    "default": uq.GP(),
    "line + cycle": uq.GP(uq.kernels.Linear() + uq.kernels.Periodic(period=1.0)),
}

rmse = {}
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, model) in zip(axes, models.items(), strict=True):
    fit = uq.fit(model, year[past], level[past], method="map", seed=0)
    rmse[name] = uq.score(fit.predict(year[~past]), level[~past])["rmse"]
    uq.plots.bands(fit.predict(year), year, data=(year, level), ax=ax)
    ax.axvline(10, color="grey")
    ax.set_title(f"{name}: forecast RMSE {rmse[name]:.2f}")
plt.show()
check("9.2", pred=fit.predict(year[~past]))

# %% [markdown]
# The default kernel has one lengthscale. It spends it on the trend, and calls the cycle noise. The
# built one forecasts to about the noise level of 0.2.
#
# ## 3. Looking for a minimum
#
# Expected improvement is $\mathrm{E}[\max(0, \text{best so far} - f(x))]$. It is large where the
# mean is low, or the doubt is high.


# %%
def experiment(x):
    return np.sin(3 * x) + x**2 - 0.7 * x


surrogate = uq.GP(uq.kernels.Matern52(), head=uq.heads.Gaussian(noise_sd=0.01))
candidates, runs = np.linspace(-1, 2, 151), np.array([-0.9, -0.6, -0.2, 0.1])
for _ in range(3):
    fit = uq.fit(surrogate, runs, experiment(runs), method=uq.MAP(starts=1), seed=0)
    runs = np.append(runs, fit.suggest(candidates, 2, criterion="ei"))
found, least = experiment(runs).min(), experiment(candidates).min()
print("New runs:", runs[4:].round(2))
print(f"Lowest value found: {found:.3f}. True minimum: {least:.3f}")
check("9.3", runs=runs)

# %% [markdown]
# It finds the minimum, near −0.36. Unlike the lesson's design, it does not try to learn the
# function everywhere.
