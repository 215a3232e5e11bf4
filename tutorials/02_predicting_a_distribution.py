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
# # 2. Predicting a distribution
#
# After this lesson you can:
#
# - read a loss function as a claim about the noise;
# - choose a head for noise that changes, errors that are correlated, several answers, or an unknown
#   shape;
# - compare heads on held-out rows.
#
# The sequence follows the part of Daniel (2022) on density networks. Mixtures are from Bishop
# (1994), and the pinball loss from Koenker and Bassett (1978).
#
# ## The idea
#
# Let a net give the *parameters* $\theta(x)$ of a distribution, and train it to make the data
# probable. The map from its raw outputs to the distribution is the **head**. For a Gaussian, one
# row's negative log-likelihood (NLL) is
#
# $$-\log p(y \mid x) = \frac{(y - \mu(x))^2}{2\sigma(x)^2} + \log \sigma(x) + \text{constant}.$$
#
# Hold $\sigma$ constant, and this is least squares: whoever uses squared error has assumed the same
# noise everywhere. Set $\sigma$ free, and the first term pays for raising it where errors are
# large, while the second charges for it. No row needs a label for its noise.
#
# Given no head, `uq.BNN` chooses one from the target, and says which. Here we choose by hand. This
# lesson is all about aleatoric uncertainty, so we fit just one net at a time, with `uq.MAP`. It
# warns where a net has few rows for each weight, and the last section shows why.
#
# ## Noise that changes

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from course import check

import pyrouq as uq


def train(head, x, y):
    return uq.fit(uq.BNN(hidden=[16], head=head), x, y, method=uq.MAP(steps=1500), seed=0)


toy, test = uq.datasets.changing_noise(400), uq.datasets.changing_noise(500, seed=1)
fits = {
    "constant noise": train(uq.heads.Gaussian(), toy.x, toy.y),
    "heteroscedastic": train(uq.heads.Heteroscedastic(), toy.x, toy.y),
}

grid = np.linspace(-2, 2, 100)
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, fit) in zip(axes, fits.items(), strict=True):
    uq.plots.bands(fit.predict(grid), grid, data=(toy.x, toy.y), ax=ax).set_title(name)
plt.show()

table = uq.compare(fits, test.x, test.y)
print(table[["nll", "diff", "diff_se", "rmse", "coverage_90"]].round(3))

# %% [markdown]
# The two have nearly the same RMSE, and both 90% bands hold about 90% of new rows. But one band is
# too wide on the left and too narrow on the right. The NLL sees that: `diff`, the distance from the
# best, is many times its standard error.
#
# ## Errors that are correlated
#
# A detector reports a position in two coordinates. Two separate sds can only draw ellipses along
# the axes. `MultivariateGaussian` predicts a triangular matrix $L(x)$, and uses the covariance
# $LL^\top$, which is valid whatever the net says.

# %%
position = uq.datasets.correlated_position(800)
joint = train(uq.heads.MultivariateGaussian(), position.x, position.y)

probes = np.array([[-0.8, 0.0], [0.0, 0.0], [0.8, 0.0]])
samples = joint.predict(probes).sample(500, seed=0).values  # (sample, row, output)
correlation = [np.corrcoef(samples[:, row].T)[0, 1] for row in range(3)]

_, ax = plt.subplots(figsize=(8, 3), layout="constrained")
for row, truth in enumerate(position.truth(probes).correlation):
    ax.plot(*samples[:, row].T, ".", ms=3, label=f"{correlation[row]:.2f} (truth {truth:.2f})")
ax.set(title="Predicted positions for three inputs", xlabel="first coordinate", ylabel="second")
ax.legend(title="correlation", markerscale=3)
plt.show()

# %% [markdown]
# The cloud tilts one way on the left and the other way on the right, as the true errors do.
#
# ## Several answers
#
# We observe $x \approx y^2$ and want $y$. Both $+\sqrt{x}$ and $-\sqrt{x}$ fit, and their mean, 0,
# does not. A mixture gives each answer its own Gaussian:
#
# $$p(y \mid x) = \sum_k \pi_k(x)\, \mathcal{N}(y \mid \mu_k(x), \sigma_k(x)^2).$$

# %%
inverse = uq.datasets.bimodal_inverse(400)
heads = {"one Gaussian": uq.heads.Heteroscedastic(), "mixture of two": uq.heads.Mixture(2)}
simulated = {
    name: train(head, inverse.x, inverse.y).predict().sample(1, seed=0).values[0]
    for name, head in heads.items()
}

_, axes = plt.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
for ax, (name, values) in zip(axes, {"data": inverse.y, **simulated}.items(), strict=True):
    ax.plot(inverse.x, values, ".", ms=4)
    ax.set(title=name, xlabel="x", ylabel="y")
plt.show()

# %% [markdown]
# Simulating from a model is the quickest test of it. One Gaussian fills the space between the
# branches, where the data never go. The mixture leaves it nearly empty.
#
# ## No assumed shape
#
# To learn the quantile $q$ at level $\tau$, charge $\tau$ for each unit by which $y$ is above it,
# and $1 - \tau$ for each unit below. This is the pinball loss:
#
# $$\ell_\tau(y, q) = \max\{\tau (y - q),\ (\tau - 1)(y - q)\}.$$
#
# It needs no family of distributions. Here the noise is skewed upwards.

# %%
rng = np.random.default_rng(0)
x = rng.uniform(-2, 2, 1400)
y = np.sin(2 * x) + rng.exponential(0.5, 1400)
heads = {"Gaussian": uq.heads.Heteroscedastic(), "quantiles": uq.heads.Quantile([0.05, 0.5, 0.95])}

missed = {}
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, head) in zip(axes, heads.items(), strict=True):
    fit = train(head, x[:400], y[:400])
    uq.plots.bands(fit.predict(grid), grid, data=(x[:400], y[:400]), ax=ax).set_title(name)
    lower, upper = fit.predict(x[400:]).interval(0.9)
    missed[name] = {
        "below": np.mean(y[400:] < lower.values),
        "above": np.mean(y[400:] > upper.values),
    }
plt.show()
print(pd.DataFrame(missed).T)

# %% [markdown]
# Each side should miss 5% of new rows. The symmetric band reaches down to where there are no data,
# and does almost all its missing above. The quantiles miss on both sides. The price is that they
# give no density and no mean.
#
# ## What goes wrong
#
# The likelihood grows without limit if the mean passes through a row and $\sigma$ shrinks there.
# With few rows, and a prior so wide that it hardly restrains the weights, one net can nearly do
# that.

# %%
loose = uq.BNN(hidden=[16], head=uq.heads.Heteroscedastic(), prior=uq.priors.Normal(scale=20.0))
few = uq.fit(loose, toy.x[:15], toy.y[:15], method=uq.MAP(steps=1500), seed=0)
covered = uq.score(few.predict(test.x), test.y)["coverage_90"]
print(f"The 90% band holds {covered:.0%} of new rows")
uq.plots.bands(few.predict(grid), grid, data=(toy.x[:15], toy.y[:15]), truth=np.sin(2 * grid))
plt.show()

# %% [markdown]
# The band holds far fewer rows than it promises. A head describes noise, and has no way to say "I
# have seen only 15 rows". That takes a posterior, which is the next lesson.
#
# ## Exercises
#
# **2.1** Write the pinball loss for an array `y`. Then show on paper that its expectation is least
# at the $\tau$ quantile.


# %%
def pinball(y, q, tau): ...


check("2.1", pinball=pinball)

# %% [markdown]
# **2.2** The constant-noise band holds about 90% of the test rows overall. What share does it hold
# in each third of $x$, from left to right? `uq.checks.by_group` will help.

# %%
check("2.2", coverage=[..., ..., ...])

# %% [markdown]
# **2.3** Add 5 to one target in twenty of `toy`, and fit the `Heteroscedastic` and `StudentT`
# heads. Give the rms distance of each one's median from the true curve, which is
# `test.truth().mean`.

# %%
check("2.3", gaussian=..., student=...)

# %% [markdown]
# [Worked solutions](solutions/02_predicting_a_distribution.ipynb)
