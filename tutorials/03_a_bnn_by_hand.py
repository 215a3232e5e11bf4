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
# # 3. A Bayesian neural network by hand, then in one line
#
# After this lesson you can:
#
# - write a Bayesian neural network (BNN) as a Pyro program;
# - turn posterior draws into a prediction yourself;
# - say what `uq.BNN` does for you.
#
# You need a little PyTorch, and no Pyro. Del Corso et al. (2025) review BNNs, and their Remark 14
# links priors to weight decay.
#
# ## The idea
#
# Ordinary training picks one set of weights $w$. A BNN keeps all that are plausible. Bayes' theorem
# weighs each by its prior and by how well it explains the rows:
#
# $$p(w \mid D) \propto p(w) \prod_i p(y_i \mid x_i, w).$$
#
# We cannot write that distribution down, but we can draw $w_1, \dots, w_S$ from it. The prediction
# is then a mixture, with one part for each draw:
#
# $$p(y \mid x, D) \approx \frac{1}{S} \sum_s p(y \mid x, w_s).$$
#
# Our data have a gap in the middle, and a known noise sd of 0.1.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from course import check

import pyrouq as uq

rng = np.random.default_rng(0)
x = np.concatenate([rng.uniform(-2, -0.8, 20), rng.uniform(0.8, 2, 20)])[:, None]
y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=40)
grid = np.linspace(-3.5, 3.5, 141)[:, None]

# %% [markdown]
# ## By hand
#
# A Pyro model is a function that tells how the data could have come about. Three things in it are
# new:
#
# - `pyro.sample(name, distribution)` is a random variable, or *site*. With `obs=`, it is one that
#   we observed.
# - `.to_event(n)` makes the last `n` axes one joint value, such as a matrix of weights.
# - `pyro.plate` says that the rows are independent, given what is outside it.


# %%
def weights(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def network(x, y=None):
    hidden = torch.tanh(x @ weights("w1", 1, 16) + weights("b1", 16))
    mean = hidden @ weights("w2", 16) + weights("b2", 1)
    with pyro.plate("row", len(x)):
        return pyro.sample("y", dist.Normal(mean, 0.1), obs=y)


# %% [markdown]
# Call it without `y`, and it invents a data set from the prior. Call it with `y` under a *trace*,
# and Pyro records each site. The sum of their log probabilities is the log of the right side of
# Bayes' theorem. That number and its gradient are all that an inference method needs.

# %%
pyro.set_rng_seed(0)
trace = pyro.poutine.trace(network).get_trace(torch.tensor(x).float(), torch.tensor(y).float())
trace.compute_log_prob()
for name in ("w1", "b1", "w2", "b2", "y"):
    site = trace.nodes[name]
    print(f"{name:3} shape {tuple(site['value'].shape)!s:8} log p = {site['log_prob_sum']:.1f}")

# %% [markdown]
# Random weights explain the data terribly, so the last term dwarfs the others. A sampler, here the
# MCLMC of lesson 1, finds weights that do better. `uq.fit` takes the function as it is.

# %%
sampler = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=200)
by_hand = uq.fit(network, x, y, method=sampler, seed=0)
print(dict(by_hand.posterior["w1"].sizes))

# %% [markdown]
# Each draw is an ordinary net. Let us run all 400 in NumPy, to see that there is no more to it.

# %%
draws = [by_hand.posterior[name].values.reshape(400, -1) for name in ("w1", "b1", "w2", "b2")]
curves = np.array(
    [np.tanh(grid * w1 + b1) @ w2 + b2 for w1, b1, w2, b2 in zip(*draws, strict=True)]
)
our_sd = np.sqrt(curves.var(0) + 0.1**2)
print("Our sd is that of predict():", np.allclose(our_sd, by_hand.predict(grid).sd, rtol=0.01))

_, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
ax.plot(grid, curves[::10].T, color="C0", alpha=0.3, lw=1)
ax.plot(x, y, "k.")
ax.set(title="40 nets from the posterior", xlabel="x", ylabel="y")
plt.show()

# %% [markdown]
# The nets agree where there are rows. They part in the gap and beyond the ends. That disagreement
# is the epistemic uncertainty.
#
# ## In one line
#
# `uq.BNN` writes such a program for you. With the same prior and noise, and no scaling of the data,
# it is the same model.

# %%
model = uq.BNN(
    hidden=[16],
    prior=dist.Normal(0.0, 1.0),
    head=uq.heads.Gaussian(noise_sd=0.1),
    standardize=False,
)
packaged = uq.fit(model, x, y, method=sampler, seed=0)

_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, fit) in zip(axes, {"by hand": by_hand, "uq.BNN": packaged}.items(), strict=True):
    uq.plots.bands(fit.predict(grid), grid, data=(x, y), ax=ax).set_title(name)
plt.show()

# %% [markdown]
# They differ only by the luck of the draws. In daily use the whole line is
# `uq.fit(uq.BNN(), x, y)`. It also standardises the data, sizes the net, chooses a head, learns the
# noise and the width of the prior, and picks the method. `uq.BNN(net)` takes any PyTorch module of
# yours.
#
# ## What goes wrong
#
# **Shapes.** If `y` is a column and the mean is a vector, they broadcast to a 40 × 40 table, and
# every target is compared with every prediction. Such a model can train without complaint, and
# learn a constant. `uq.fit` refuses it.

# %%
refusal = None
try:
    uq.fit(network, x, y[:, None], method=sampler)
except uq.InputError as error:
    refusal = str(error)
print(refusal)

# %% [markdown]
# **Keeping only the best net.** The log of a Normal prior is $-\tfrac12 \sum w^2$, so the
# posterior's peak, the *MAP* estimate, is ordinary training with weight decay. It has a prior, and
# still no epistemic uncertainty.

# %%
point = uq.fit(model, x, y, method=uq.MAP(steps=1500), seed=0)
places = {"among the rows": 1.4, "in the gap": 0.0, "outside": 3.5}
probes = np.array([*places.values()])[:, None]
sds = pd.DataFrame(
    {"posterior": packaged.predict(probes).sd, "MAP": point.predict(probes).sd}, list(places)
)
print(sds.round(2))

# %% [markdown]
# ## Exercises
#
# **3.1** With noise sd $\sigma$ and a prior sd $s$, which weight decay $\lambda$ in
# $\sum_i (y_i - f(x_i))^2 + \lambda \sum w^2$ gives the MAP estimate?


# %%
def decay(noise_sd, prior_sd): ...


check("3.1", decay=decay)

# %% [markdown]
# **3.2** Suppose that the noise is unknown. Copy `network`, give the noise's sd a prior in a site
# named `noise`, and infer it.


# %%
def noisy_network(x, y=None): ...


check("3.2", model=noisy_network)

# %% [markdown]
# **3.3** Add five rows from −0.5 to 0.5. Give the epistemic sd after, divided by that before, at
# $x = 0$ and at $x = 3.5$.

# %%
check("3.3", gap=..., outside=...)

# %% [markdown]
# [Worked solutions](solutions/03_a_bnn_by_hand.ipynb)
