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
# # Solutions to lesson 12. A whole study
#
# The exercises are at the end of [the lesson](../12_a_whole_study.ipynb). This notebook runs by
# itself.
#
# ## 1. The training set is a prior
#
# The model learns $p(\text{shares} \mid \text{spectrum})$ for sources like those that it saw. It
# will pull a nearly pure source towards the middle, and so report too little Cs-137.
#
# ## 2. A nearly pure source
#
# Expected counts are linear in the shares, so a regression of counts on shares gives the four pure
# spectra.

# %%
import numpy as np

import pyrouq as uq

toy = uq.datasets.gamma_proportions(900)
x, y = np.sqrt(toy.x), toy.y
sampler = uq.MCLMC(chains=4, draws=15, warmup=2000, thin=200)
fit = uq.fit(
    uq.BNN(hidden=[8], head=uq.heads.Proportions()), x[:400], y[:400], method=sampler, seed=0
)

pure = np.linalg.lstsq(y[:400], toy.x[:400])[0].clip(0)
counts = np.random.default_rng(0).poisson([0.01, 0.01, 0.97, 0.01] @ pure, (50, 24))
pred = fit.predict(np.sqrt(counts))
estimate = float(pred.mean[:, 2].mean())
reached = float((pred.interval(0.9)[1][:, 2] >= 0.97).mean())
print(f"Mean estimate {estimate:.2f}; {reached:.0%} of the 90% intervals reach 0.97")

# %% [markdown]
# The estimate is too low, and most intervals miss. Calibration is an average over a population of
# sources. If nearly pure ones matter, put them in the simulation.
#
# ## 3. A guarantee for each isotope
#
# The rows that chose the model are not quite new to it, so for a strict guarantee we simulate fresh
# ones.

# %%
fresh = uq.datasets.gamma_proportions(500, seed=1)
bounds = uq.conformalize(fit.predict(np.sqrt(fresh.x)), fresh.y, level=0.95)
lower, upper = bounds(fit.predict(x[700:]))
inside = (lower.values <= y[700:]) & (y[700:] <= upper.values)
print("Each isotope:", inside.mean(0).round(2), f"All four: {inside.all(1).mean():.2f}")

# %% [markdown]
# Each holds about 95% of the time, and all four together less often. To guarantee all four at 95%,
# ask for $1 - 0.05/4 = 98.75\%$ from each.
