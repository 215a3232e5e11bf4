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
# # 9. Gaussian processes
#
# After this lesson you can:
#
# - compute a Gaussian process (GP) posterior in a few lines;
# - let a GP choose the next experiment;
# - recognise when one kernel is not enough, and stack GPs or learn the features.
#
# The standard text is Rasmussen and Williams (2006). Stacked GPs are trained as in Salimbeni and
# Deisenroth (2017), and deep kernels are from Wilson et al. (2016). Del Corso et al. (2025) review
# GPs as surrogates for costly experiments.
#
# ## The idea
#
# A BNN reaches a prior on functions by way of weights. A GP states one directly: the values at any
# inputs are jointly Gaussian, with a covariance given by a *kernel*, such as
#
# $$k(x, x') = s^2 \exp\left(-\frac{(x - x')^2}{2\ell^2}\right).$$
#
# Inputs within a lengthscale $\ell$ of each other have similar values. With Gaussian noise, the
# posterior is a formula. Let $K$ be the kernel among the training rows, and $k_\ast$ that between
# them and a new input:
#
# $$\text{mean} = k_\ast^\top (K + \sigma^2 I)^{-1} y, \qquad
# \text{variance} = s^2 - k_\ast^\top (K + \sigma^2 I)^{-1} k_\ast.$$

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from course import check
from torch import nn

import pyrouq as uq

rng = np.random.default_rng(0)
x = rng.uniform(-2, 2, 12)
y = np.sin(2 * x) + 0.1 * rng.normal(size=12)
grid = np.linspace(-4, 4, 161)


def k(a, b):
    return np.exp(-0.5 * (a[:, None] - b) ** 2 / 0.7**2)


solved = np.linalg.solve(k(x, x) + 0.1**2 * np.eye(12), k(x, grid))
mean, variance = y @ solved, 1 - (k(x, grid) * solved).sum(0)

kernel = uq.kernels.SquaredExponential(lengthscale=0.7, variance=1.0)
model = uq.GP(kernel, head=uq.heads.Gaussian(noise_sd=0.1), standardize=False)
fixed = uq.fit(model, x, y, seed=0).predict(grid)
agree = np.allclose([fixed.mean, fixed.decompose().epistemic_var], [mean, variance], atol=1e-4)
print("uq.GP gives the same mean and variance:", agree)

# %% [markdown]
# We seldom know $\ell$, $s$ and $\sigma$. Left out, they get priors, and NUTS samples them.

# %%
learned = uq.fit(uq.GP(), x, y, method=uq.NUTS(draws=1500, target_accept=0.97), seed=0)
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, pred) in zip(
    axes,
    {"fixed kernel": fixed, "inferred kernel": learned.predict(grid, draws=200, seed=0)}.items(),
    strict=True,
):
    uq.plots.bands(pred, grid, data=(x, y), truth=np.sin(2 * grid), ax=ax).set_title(name)
plt.show()

# %% [markdown]
# Away from the rows $k_\ast$ vanishes, so the GP returns to its prior. Unlike the net of lesson 7,
# it cannot be sure far from its data.
#
# ## Sequential design
#
# Suppose that each row is a day of computing. `suggest` picks the candidates with the most
# epistemic uncertainty. We start with four runs, all on the left, and add three batches of two.


# %%
def experiment(x):
    return np.sin(3 * x) + x**2 - 0.7 * x


surrogate = uq.GP(uq.kernels.Matern52(), head=uq.heads.Gaussian(noise_sd=0.01))
candidates, runs = np.linspace(-1, 2, 151), np.array([-0.9, -0.6, -0.2, 0.1])
rmse = []
_, axes = plt.subplots(1, 4, figsize=(12, 3), sharey=True, layout="constrained")
for ax in axes:
    fit = uq.fit(surrogate, runs, experiment(runs), method=uq.MAP(starts=1), seed=0)
    pred = fit.predict(candidates)
    rmse.append(np.sqrt(np.mean((pred.mean.values - experiment(candidates)) ** 2)))
    uq.plots.bands(pred, candidates, truth=experiment, ax=ax).get_legend().remove()
    ax.plot(runs, experiment(runs), "ko", ms=4)
    ax.set_title(f"{len(runs)} runs: RMSE {rmse[-1]:.2f}")
    runs = np.append(runs, fit.suggest(candidates, 2))
plt.show()

# %% [markdown]
# The first new runs go to the empty right side, and later ones fill the gaps. The error against the
# dashed truth falls to a fraction of what it was.
#
# ## What goes wrong
#
# Our kernel has one lengthscale for all of $x$. Give it a step, which is flat almost everywhere and
# abrupt in one place, and it must choose a short one.
#
# There are two ways out, and both bend the input before the GP sees it. A **stacked GP** does so
# with another GP, $f(g(x))$. A **deep kernel** does so with a net,
# $k(\text{net}(x), \text{net}(x'))$.

# %%
x = rng.uniform(-1, 1, (400, 1))
y = np.sign(x[:, 0]) + 0.1 * rng.normal(size=400)
x_train, y_train, x_test, y_test = x[:100], y[:100], x[100:], y[100:]

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
fits = {
    "one GP": uq.fit(uq.GP(), x_train, y_train, method="map", seed=0),
    "stacked GP": uq.fit(uq.StackedGP(inducing=16), x_train, y_train, seed=0),
    "deep kernel": uq.fit(uq.DeepKernel(net), x_train, y_train, seed=0),
}
grid = np.linspace(-2, 2, 201)[:, None]
preds = {name: fit.predict(grid, draws=200, seed=0) for name, fit in fits.items()}
_, axes = plt.subplots(1, 3, figsize=(13, 4), sharey=True, layout="constrained")
for ax, (name, pred) in zip(axes, preds.items(), strict=True):
    uq.plots.bands(pred, grid, data=(x_train, y_train), ax=ax).set_title(name)
plt.show()

table = uq.compare(
    {name: fit.predict(x_test, draws=200, seed=0) for name, fit in fits.items()},
    y=y_test,
    by="crps",
)
print(table[["crps", "diff", "diff_se", "coverage_90"]].round(3))

# %% [markdown]
# The single GP ripples along the flat parts. The other two stay flat and turn sharply. Both have a
# lower CRPS, a score for the whole distribution in the units of $y$. The net's weights have a
# posterior too: as point estimates (`stochastic=False`) they would chase the noise.
#
# Now look beyond ±1, where the deep kernel is nearly as sure as among the data. Its net maps new
# inputs onto the features of old ones, so the GP thinks that it has seen them. This is *feature
# collapse* (van Amersfoort et al. 2021). It happens to be harmless for a step, and would not be if
# the function turned.
#
# ## Exercises
#
# **9.1** With the kernel and the noise fixed, double every $y$. By what factor do the posterior
# mean and variance change? What does that imply for sequential design?

# %%
check("9.1", mean=..., variance=...)

# %% [markdown]
# **9.2** Here are ten years of a trend with a yearly cycle. Forecast the three years in `future`,
# with a kernel that you build from `uq.kernels`.

# %%
year, future = np.split(np.arange(104) / 8, [80])
level = 0.3 * year + np.sin(2 * np.pi * year) + 0.2 * np.random.default_rng(0).normal(size=80)

check("9.2", pred=...)

# %% [markdown]
# **9.3** Start from the same four runs, and find the minimum of `experiment` in six more, with
# `suggest(..., criterion="ei")`: the expected improvement. Give the inputs of all ten.

# %%
check("9.3", runs=...)

# %% [markdown]
# [Worked solutions](solutions/09_gaussian_processes.ipynb)
