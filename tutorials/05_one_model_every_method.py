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
# # 5. When can an approximation be trusted?
#
# After this lesson you can:
#
# - say in a sentence how each sampler and each approximation works;
# - recognise the error that each approximation makes;
# - test an approximation where the exact answer is unknown, for the prediction that you need.
#
# Del Corso et al. (2025) review these methods. HMC is explained by Neal (2011), and NUTS is from
# Hoffman and Gelman (2014). MCLMC is from Robnik et al. (2023), and the test by importance weights
# from Yao et al. (2018).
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


log_k, log_v = np.meshgrid(np.linspace(-4, 4, 400), np.linspace(-3, 4, 400))
mean = np.exp(log_v)[..., None] * x / (np.exp(log_k)[..., None] + x)
exact = np.exp(-0.5 * (((y - mean) / 0.05) ** 2).sum(-1) - 0.5 * (log_v**2 + log_k**2))
exact /= exact.sum()
exact_mean = (exact * log_v).sum()
exact_sd = np.sqrt((exact * (log_v - exact_mean) ** 2).sum())
print(f"log V = {exact_mean:.2f} ± {exact_sd:.2f}")

# %% [markdown]
# ## Four samplers
#
# A sampler is a random walk that visits each place in proportion to its posterior density $p$.
# Given time, the first three are exact.
#
# - **Metropolis** proposes a random step from $w$ to $w'$, and takes it with probability
#   $\min(1, p(w')/p(w))$. The posterior's unknown normalising constant cancels.
# - **Hamiltonian Monte Carlo (HMC)** gives $w$ a random momentum, and lets it slide for a while
#   over the landscape $-\log p$. The gradient steers it along valleys, so that long moves are
#   accepted.
# - **NUTS** is HMC that ends each path when it starts to turn back. There is no path length to
#   choose.
# - **MCLMC**, microcanonical Langevin Monte Carlo, moves at constant speed, and the gradient only
#   turns it. It is the default for nets, so it deserves a closer look.
#
# With $d$ unknowns, MCLMC has a position $w$ and a direction $u$ of length 1. The part of the
# gradient that lies across $u$ bends the path towards higher density:
#
# $$\frac{dw}{dt} = u, \qquad \frac{du}{dt} = \frac{(I - u u^\top)\, \nabla \log p(w)}{d - 1}.$$
#
# That is just enough bending for the time spent in each place to be proportional to $p$. A little
# noise on $u$ keeps it from going round in circles. There is no accept step, so every gradient
# moves it on. The price is a small bias, as a computer follows the path in finite steps. For
# `warmup` steps it tunes their size, to keep that error small. Then each chain keeps `draws`
# points, one in every `thin` steps, since neighbours are nearly the same.
#
# ## Four approximations
#
# These fit a simple distribution $q$, the *guide*, and draw from that. Variational inference
# maximises the *evidence lower bound*, which is the same as minimising the divergence
# $\mathrm{KL}(q\,\Vert\,p)$:
#
# $$\text{ELBO} = \mathrm{E}_q[\log p(D \mid w)] - \mathrm{KL}(q \,\Vert\, \text{prior}).$$
#
# - **Mean-field** takes $q$ to be independent Gaussians.
# - **Full-rank** takes it to be one Gaussian with correlations, so $q$ can tilt.
# - A **flow** passes a Gaussian through a learned, invertible map, so $q$ can bend.
# - **Laplace** needs no ELBO. It puts a Gaussian at the peak, with the curvature found there.
#
# The model stays as it is. Only `method=` changes.

# %%
methods = {
    "Metropolis": "metropolis",
    "HMC": uq.HMC(chains=2, draws=800, warmup=300),
    "NUTS": uq.NUTS(target_accept=0.95),
    "MCLMC": "mclmc",
    "mean-field": uq.SVI("meanfield"),
    "full-rank": uq.SVI("fullrank"),
    "flow": "flow",
    "Laplace": "laplace",
}
fits = {name: uq.fit(enzyme, x, y, method=method, seed=0) for name, method in methods.items()}

_, axes = plt.subplots(2, 4, figsize=(12, 6), sharex=True, sharey=True, layout="constrained")
for ax, (name, fit) in zip(axes.flat, fits.items(), strict=True):
    k, v = (fit.posterior[site].values.ravel()[-1000:] for site in ("log_k", "log_v"))
    ax.plot(k, v, ".", ms=2, alpha=0.5)
    ax.contour(log_k, log_v, exact / exact.max(), [0.01, 0.3], colors="k", linewidths=0.7)
    ax.set(title=name, xlabel="log K", ylabel="log V", xlim=(-2.5, 2.5), ylim=(-1.3, 2))
    ax.label_outer()
plt.show()

# %% [markdown]
# The black contours are the exact posterior: a thin, curved ridge. The samplers fill it. The flow
# and full-rank stop short of its upper end. Laplace lies along its tangent, so its lower tail
# leaves the ridge. Mean-field cannot tilt, so it shrinks to a spot that fits inside. That is the
# habit of $\mathrm{KL}(q \,\Vert\, p)$, which punishes $q$ for going where $p$ is small, and hardly
# at all for leaving parts of $p$ out.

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
table["diagnosis ok"] = [fit.diagnose().ok for fit in fits.values()]
print(table.round(2))

# %% [markdown]
# ## A test that needs no exact answer
#
# The last column was found without the grid. Give each draw from $q$ the *importance weight*
#
# $$r_s = \frac{p(D \mid w_s)\, p(w_s)}{q(w_s)}.$$
#
# If $q$ is the posterior, all the weights are equal. If it is too narrow, the rare draws in its
# tails get huge ones. `diagnose()` objects when a few draws hold most of the weight, or when the
# weights move a mean or an sd. That is the warning above, about mean-field.
#
# The test is cheap, and sees only where $q$ goes. A tail or a mode that it never visits leaves no
# trace: full-rank passes, with about two thirds of the true sd. The stronger test is to run a
# sampler once, and `sampler_agreement` sets the two side by side. `spread` is the ratio of their
# sds, and `held` the share of the sampler's draws inside the approximation's 90% interval.

# %%
agreement = {
    name: uq.checks.sampler_agreement(fits[name], sampler=fits["NUTS"])
    for name in ("mean-field", "full-rank")
}
print(pd.concat({name: one.table for name, one in agreement.items()}).round(2).to_string())

# %% [markdown]
# Now full-rank's shortfall shows: its spread is about 0.7, and its interval holds well under 90%.
#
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
# its interval is several times too narrow.
#
# ## The same for a net
#
# A net has too many weights for importance weights to work, and its weights mean nothing anyway. So
# it is compared with the sampler by its predictions: among the rows, in the gaps, and beyond.

# %%
x_net = np.concatenate([rng.uniform(-2, -0.8, 30), rng.uniform(0.8, 2, 30)])
y_net = np.sin(2 * x_net) + 0.1 * rng.normal(size=60)
net = uq.BNN(hidden=[8], head=uq.heads.Gaussian())
quick = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=100)
nets = {
    name: uq.fit(net, x_net, y_net, method=method, seed=0)
    for name, method in {"MCLMC": quick, "mean-field": uq.SVI(steps=2000)}.items()
}
net_check = uq.checks.sampler_agreement(nets["mean-field"], sampler=nets["MCLMC"])
print(net_check.table.round(2).to_string())

grid = np.linspace(-4, 4, 100)
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, fit) in zip(axes, nets.items(), strict=True):
    uq.plots.bands(fit.predict(grid), grid, data=(x_net, y_net), ax=ax).set_title(name)
plt.show()

# %% [markdown]
# The guide is far too sure in the gap, as it was away from the enzyme's rows. `uq.fit` warned of
# that by itself: where it is cheap enough, it runs short chains and makes this comparison. Beyond
# the ends both bands open, as the default prior has a term there that no row can narrow.
#
# | You need | Trust an approximation when |
# |---|---|
# | Predictions for rows like the training rows | It is calibrated on held-out rows (lesson 11) |
# | A parameter and its interval | `diagnose()` passes, and `sampler_agreement` has spread near 1 |
# | Predictions far from the data | `sampler_agreement(fit, x)` passes at those rows |
#
# Where a sampler is too dear, make the comparison on a smaller version of the problem.
#
# ## Exercises
#
# **5.1** For a Gaussian posterior with unit variances and correlation $\rho$, mean-field finds the
# variance $1 - \rho^2$. Write its `sd / exact sd`. How well does that predict the table above, with
# $\rho$ from the NUTS draws?


# %%
def sd_share(rho): ...


check("5.1", share=sd_share)

# %% [markdown]
# **5.2** Run `uq.Metropolis` with a fixed `step_size` of 0.005, 0.2 and 10. Draw the traces, and
# give each one's smallest bulk effective sample size, from `diagnose()`. Why do two of them fail?

# %%
check("5.2", ess=[..., ..., ...])

# %% [markdown]
# **5.3** Measure again, at concentrations from 0.05 to 8. What share of the sd of $\log V$ does the
# full-rank guide recover now? Why?

# %%
check("5.3", share=...)

# %% [markdown]
# [Worked solutions](solutions/05_one_model_every_method.ipynb)
