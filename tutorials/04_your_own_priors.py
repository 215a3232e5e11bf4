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
# # 4. Your own priors
#
# After this lesson you can:
#
# - see what a prior claims, by simulating from it;
# - give a net a prior of your own, including one that picks out inputs;
# - detect a prior that fights the data.
#
# The way of working is that of Gabry et al. (2019). The horseshoe is that of Piironen and Vehtari
# (2017).
#
# ## The idea
#
# Few people have a view on weight number 37. But a prior on parameters implies one on data, the
# *prior predictive* distribution:
#
# $$p(y \mid x) = \int p(y \mid x, w)\, p(w)\, dw.$$
#
# On data we do have views. So draw $w$ from the prior, simulate $y$, and ask whether it could have
# happened. It should cover all that is plausible, and little that is absurd.
#
# ## A vague prior is a strong claim
#
# A seed germinates with probability $\mathrm{sigmoid}(a + b x)$, where $x$ is a standardised dose.
# Knowing nothing, we might give $a$ and $b$ an sd of 10.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist

import pyrouq as uq


def germination(sd):
    def model(x, y=None):
        a = pyro.sample("a", dist.Normal(0.0, sd))
        b = pyro.sample("b", dist.Normal(0.0, sd))
        with pyro.plate("tray", len(x)):
            pyro.sample("germinated", dist.Binomial(100, logits=a + b * x), obs=y)

    return model


dose = np.linspace(-1, 1, 10)
extreme = {}
_, axes = plt.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
for ax, sd in zip(axes, (10.0, 1.0), strict=True):
    trays = uq.prior_predictive(germination(sd), dose, seed=0).sample(500, seed=0).values.ravel()
    extreme[sd] = np.mean((trays < 5) | (trays > 95))
    ax.hist(trays, np.linspace(0, 100, 21))
    ax.set(title=f"prior sd {sd:g}: {extreme[sd]:.0%} under 5 or over 95", xlabel="seeds of 100")
plt.show()

# %% [markdown]
# The "vague" prior is confident that nearly all seeds in a tray germinate, or nearly none. The
# narrower one is the more open-minded.
#
# ## What a net's prior says
#
# For a net, look at whole functions. `uq.priors.Normal(scale)` gives each weight an sd of `scale`
# over the square root of its layer's number of inputs.

# %%
grid = np.linspace(-2, 2, 100)
_, axes = plt.subplots(2, 3, figsize=(10, 5), sharex=True, layout="constrained")
for row, activation in zip(axes, ("tanh", "relu"), strict=True):
    for ax, scale in zip(row, (0.3, 1.5, 8.0), strict=True):
        model = uq.BNN(hidden=[16], activation=activation, prior=uq.priors.Normal(scale=scale))
        curves = uq.prior_predictive(model, grid, draws=8, seed=0).draws["mean"]
        ax.plot(grid, curves.values.T, lw=1)
        ax.set_title(f"{activation}, scale {scale}")
plt.show()

# %% [markdown]
# Mind the vertical axes. The target is standardised, so plausible functions stay within a few units
# of zero. A small scale allows only flat ones, and a large scale huge and abrupt ones. The
# activation is part of the prior too: tanh curves are smooth, and ReLU curves are made of straight
# pieces.
#
# ## Letting the data set the width
#
# A prior can be a function of a parameter's name and shape, and can sample sites of its own. Here
# all weights share an unknown width $\tau$. Its lower bound keeps the sampler out of a trap near
# zero, the funnel of lesson 6; the ready `uq.priors.Hierarchical` needs none. We set it against a
# fixed prior that is much too tight.


# %%
def shared_width(name, shape):
    return dist.Normal(0.0, pyro.sample("tau", dist.Uniform(0.5, 5.0)))


rng = np.random.default_rng(0)
x = rng.uniform(-2, 2, 40)
y = np.sin(2 * x) + 0.1 * rng.normal(size=40)

quick = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=30)
priors = {"sd 0.1": dist.Normal(0.0, 0.1), "learned width": shared_width}
fits = {}
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, prior) in zip(axes, priors.items(), strict=True):
    model = uq.BNN(hidden=[16], head=uq.heads.Gaussian(), prior=prior)
    fits[name] = uq.fit(model, x, y, method=quick, seed=0)
    uq.plots.bands(fits[name].predict(grid), grid, data=(x, y), ax=ax).set_title(name)
plt.show()
print(f"Posterior median of tau: {fits['learned width'].posterior['tau'].median():.2f}")

# %% [markdown]
# Under the tight prior the net cannot bend, so it calls the wave noise. Left to choose, the data
# ask for a width about ten times that, or more.
#
# ## A prior that says "few inputs matter"
#
# The horseshoe gives the weights of each input $j$ their own scale:
#
# $$w_{jk} \sim \mathcal{N}(0, \tau^2 \lambda_j^2), \qquad \lambda_j \sim \text{HalfCauchy}(1).$$
#
# A small $\tau$ pulls all inputs towards zero, and the heavy tail of $\lambda_j$ lets a few escape.
# Below, only the first two of ten inputs matter. A dict gives the horseshoe to the first layer
# alone.

# %%
wide = rng.normal(size=(100, 10))
target = np.sin(2 * wide[:, 0]) + 0.5 * wide[:, 1] + 0.2 * rng.normal(size=100)
model = uq.BNN(hidden=[8], head=uq.heads.Gaussian(), prior={"0.weight": uq.priors.Horseshoe()})
sparse = uq.fit(model, wide, target, method=quick, seed=0)
relevance = sparse.posterior["0.weight_scale"].median(("chain", "draw")).values.ravel()

_, ax = plt.subplots(figsize=(6, 2.5), layout="constrained")
ax.bar(range(10), relevance)
ax.set(xlabel="input", ylabel="scale of its weights", xticks=range(10))
plt.show()

# %% [markdown]
# The two real inputs get the two largest scales.
#
# ## What goes wrong
#
# A prior can be narrow and in the wrong place. The posterior then settles between prior and data,
# where neither would put it, and the sampler reports no trouble. `prior_sensitivity` raises the
# prior, then the likelihood, to a power near 1 (Kallioinen et al. 2023). A parameter that moves
# under both is being pulled two ways.
#
# These trays were simulated with $a = 0$ and $b = 2$, and the prior sd is 0.1.

# %%
germinated = rng.binomial(100, 1 / (1 + np.exp(-2 * dose)))
stubborn = uq.fit(germination(0.1), dose, germinated, seed=0)
conflict = uq.checks.prior_sensitivity(stubborn)
slope = stubborn.posterior["b"]
print(f"b = {slope.mean():.2f} ± {slope.std():.2f}; the sampler is fine: {stubborn.diagnose().ok}")
print(conflict)

# %% [markdown]
# The slope is many of its own sds from the truth, and only the check says so. The cure is to think
# again about what you knew beforehand. Moving the prior onto the estimate would count the data
# twice.
#
# ## Exercises
#
# 1. A unit sums $n$ independent standardised inputs, with weights of sd $s$. What is the sd of the
#    sum? Why does `uq.priors.Normal` divide by $\sqrt{n}$?
# 2. You know that the dose cannot harm germination. Put that in the prior, and check by simulation
#    that it did what you meant.
# 3. Fit your model to the trays. Is the conflict gone?
#
# [Worked solutions](solutions/04_your_own_priors.ipynb)
