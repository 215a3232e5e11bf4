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
# # 5. One model, every method
#
# After this lesson you can:
#
# - say in a sentence how Metropolis, HMC, NUTS, variational inference and Laplace each work;
# - recognise the error that each approximation makes;
# - judge a method by the prediction that you need from it.
#
# Del Corso et al. (2025) review these methods. HMC is explained by Neal (2011), and NUTS is from
# Hoffman and Gelman (2014).
#
# ## A posterior that we can see
#
# An enzyme's rate rises with the concentration $x$, and levels off at $V$:
#
# $$y = \frac{V x}{K + x} + \text{noise}.$$
#
# We measured only low concentrations. They fix the initial slope $V/K$ well, and say little about
# $V$ itself. With just two parameters, we can compute the posterior on a grid, and mark each method
# against it.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import pyrouq as uq

rng = np.random.default_rng(0)
x = np.linspace(0.05, 0.6, 12)
y = x / (1 + x) + 0.05 * rng.normal(size=12)


def enzyme(x, y=None):
    top = pyro.sample("log_v", dist.Normal(0.0, 1.0)).exp()
    half = pyro.sample("log_k", dist.Normal(0.0, 1.0)).exp()
    with pyro.plate("row", len(x)):
        pyro.sample("rate", dist.Normal(top * x / (half + x), 0.05), obs=y)


log_k, log_v = np.meshgrid(np.linspace(-4, 4, 400), np.linspace(-3, 4, 400))
mean = np.exp(log_v)[..., None] * x / (np.exp(log_k)[..., None] + x)
exact = np.exp(-0.5 * (((y - mean) / 0.05) ** 2).sum(-1) - 0.5 * (log_v**2 + log_k**2))
exact /= exact.sum()
exact_mean = (exact * log_v).sum()
exact_sd = np.sqrt((exact * (log_v - exact_mean) ** 2).sum())
print(f"log V = {exact_mean:.2f} ± {exact_sd:.2f}")

# %% [markdown]
# ## Three samplers
#
# A sampler is a random walk that visits each place in proportion to its posterior density $p$.
# Given time it is exact.
#
# - **Metropolis** proposes a random step from $w$ to $w'$, and takes it with probability
#   $\min(1, p(w')/p(w))$. The posterior's unknown normalising constant cancels.
# - **Hamiltonian Monte Carlo (HMC)** gives $w$ a random momentum, and lets it slide for a while
#   over the landscape $-\log p$. The gradient steers it along valleys, so that long moves are
#   accepted.
# - **NUTS** is HMC that ends each path when it starts to turn back. There is no path length to
#   choose.
#
# ## Three approximations
#
# These fit a simple distribution $q$, and draw from that. Variational inference maximises the
# *evidence lower bound*, which is the same as minimising $\mathrm{KL}(q \,\Vert\, p)$:
#
# $$\text{ELBO} = \mathrm{E}_q[\log p(D \mid w)] - \mathrm{KL}(q \,\Vert\, \text{prior}).$$
#
# - **Mean-field** takes $q$ to be independent Gaussians.
# - A **flow** passes a Gaussian through a learned, invertible map, so $q$ can bend.
# - **Laplace** needs no ELBO. It puts a Gaussian at the peak, with the curvature found there.
#
# The model stays as it is. Only `method=` changes.

# %%
methods = {
    "Metropolis": "metropolis",
    "HMC": uq.HMC(chains=2, draws=800, warmup=300),
    "NUTS": uq.NUTS(target_accept=0.95),
    "mean-field": uq.SVI("meanfield"),
    "flow": "flow",
    "Laplace": "laplace",
}
fits = {name: uq.fit(enzyme, x, y, method=method, seed=0) for name, method in methods.items()}

_, axes = plt.subplots(2, 3, figsize=(10, 6), sharex=True, sharey=True, layout="constrained")
for ax, (name, fit) in zip(axes.flat, fits.items(), strict=True):
    k, v = (fit.posterior[site].values.ravel()[-1000:] for site in ("log_k", "log_v"))
    ax.plot(k, v, ".", ms=2, alpha=0.5)
    ax.contour(log_k, log_v, exact / exact.max(), [0.01, 0.3], colors="k", linewidths=0.7)
    ax.set(title=name, xlabel="log K", ylabel="log V", xlim=(-2.5, 2.5), ylim=(-1.3, 2))
    ax.label_outer()
plt.show()

# %% [markdown]
# The black contours are the exact posterior: a thin, curved ridge. The samplers fill it. The flow
# stays within it, and stops short of the ends. Laplace lies along its tangent, so its tails leave
# the ridge. Mean-field cannot tilt, so it shrinks to a spot that fits inside. That is the habit of
# $\mathrm{KL}(q \,\Vert\, p)$, which punishes $q$ for going where $p$ is small, and hardly at all
# for leaving parts of $p$ out.

# %%
table = pd.DataFrame(
    {
        name: {
            "error of mean, in sds": (float(fit.posterior["log_v"].mean()) - exact_mean) / exact_sd,
            "sd / exact sd": float(fit.posterior["log_v"].std()) / exact_sd,
        }
        for name, fit in fits.items()
    }
).T
print(table.round(2))

# %% [markdown]
# ## What goes wrong
#
# Does a poor posterior matter? It depends on the question. Here is the predicted rate, far beyond
# the concentrations that we measured.

# %%
grid = np.linspace(0, 5, 51)
width = {}
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, name in zip(axes, ("NUTS", "mean-field"), strict=True):
    pred = fits[name].predict(grid)
    uq.plots.bands(pred, grid, data=(x, y), truth=grid / (1 + grid), ax=ax).set_title(name)
    lower, upper = pred.interval(0.9)
    width[name] = (upper - lower).values[[4, 50]]
plt.show()
width = pd.DataFrame(width, ["90% width at x = 0.4", "90% width at x = 5"])
print(width.round(2))

# %% [markdown]
# Among the data the two agree, so no held-out row from there would expose mean-field. At $x = 5$
# its interval is several times too narrow. Use NUTS wherever you can afford it. Where you cannot,
# first compare the approximation with NUTS on a smaller version of the problem.
#
# ## Exercises
#
# 1. For a Gaussian posterior with unit variances and correlation $\rho$, mean-field finds the
#    variance $1 - \rho^2$. Use the NUTS draws to predict its `sd / exact sd` above.
# 2. Run Metropolis with a fixed `step_size` of 0.005, 0.2 and 10. Draw the traces. Which is best,
#    and why do the others fail?
# 3. Try `uq.SVI("fullrank")`, a Gaussian that can tilt. How much of the sd does it recover?
#
# [Worked solutions](solutions/05_one_model_every_method.ipynb)
