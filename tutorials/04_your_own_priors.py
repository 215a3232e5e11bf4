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
# # 4. Priors on functions
#
# After this lesson you can:
#
# - see what a prior claims, by simulating from it;
# - tell a net what you know of the function: how fast it changes, which way, and where it starts;
# - find which answers depend on the prior, and detect one that fights the data.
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
import pandas as pd
import pyro
import pyro.distributions as dist
from course import check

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
# ## Say it about the function
#
# Tuning a scale until the curves look right is a roundabout way to state what you know. Suppose
# that we measured a drug's response at doses from 3 to 7, and know three things besides:
#
# | We know that the response | We write |
# |---|---|
# | changes slowly, over some 3 units of dose | `prior=uq.priors.FromGP(kernel)` |
# | never falls as the dose rises | `monotone={"dose": 1}` |
# | is 0 at dose 0, give or take 0.05 | `beliefs=[uq.priors.Belief(...)]` |
#
# Doses and responses are in our own units. Only the kernel's variance is relative: 1 means that of
# the target. `FromGP` tunes the prior on the weights until the net's curves have the covariance of
# the kernel (lesson 9). `uq.plots.functions` shows the curves before any fit.

# %%
rng = np.random.default_rng(0)
x = pd.DataFrame({"dose": rng.uniform(3, 7, 25)})
y = (2 / (1 + np.exp(5 - x["dose"])) + rng.normal(0, 0.2, 25)).rename("response")

head = uq.heads.Gaussian()
_, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
for ax, length in zip(axes, (3.0, 1.0), strict=True):
    kernel = uq.kernels.SquaredExponential(lengthscale=length, variance=1.0)
    smooth = uq.BNN(hidden=[16], head=head, prior=uq.priors.FromGP(kernel))
    uq.plots.functions(smooth, x, y, column="dose", draws=12, seed=0, ax=ax)
    ax.set_title(f"lengthscale {length:g}")
plt.show()

# %% [markdown]
# The left prior says what we meant. The right one expects turns that no pharmacologist would.
#
# The other two statements matter most where there are no rows. `monotone=` builds the net so that
# every draw rises. A belief multiplies the prior by a Gaussian in the function's value:
#
# $$p(w) \propto p_0(w)\, \mathcal{N}(f_w(0) \mid 0, 0.05^2).$$

# %%
none_at_zero = uq.priors.Belief({"dose": 0.0}, mean=0.0, sd=0.05)
models = {
    "nothing said": uq.BNN(hidden=[8], head=head),
    "monotone": uq.BNN(hidden=[8], head=head, monotone={"dose": 1}),
    "monotone, and 0 at 0": uq.BNN(
        hidden=[8], head=head, monotone={"dose": 1}, beliefs=[none_at_zero]
    ),
}
quick = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=30)
doses = pd.DataFrame({"dose": np.linspace(0, 10, 51)})

priors = uq.checks.compare_priors(
    models, x, y, contrasts={"dose": (6, 4)}, at={"dose": [1.0]}, method=quick, seed=0
)

said = {}
_, axes = plt.subplots(1, 3, figsize=(11, 3.5), sharey=True, layout="constrained")
for ax, (name, fit) in zip(axes, priors.details["fits"].items(), strict=True):
    curves = fit.predict(doses).draws["mean"].values
    ax.plot(doses["dose"], curves[::10].T, color="C0", alpha=0.3, lw=1)
    ax.plot(x["dose"], y, "k.")
    ax.set(title=name, xlabel="dose", ylim=(-3, 5))
    said[name] = {
        "curves that fall": (np.diff(curves) < -1e-4).any(1).mean(),
        **{f"sd at {at}": curves[:, 5 * at].std() for at in (1, 5, 10)},
    }
axes[0].set_ylabel("response")
plt.show()
said = pd.DataFrame(said).T
print(said.round(2))

# %% [markdown]
# These are posterior curves, from the MCLMC of lesson 1. Among the rows all three agree. Once told,
# no curve falls, but a direction says little about a level. The belief removes most of the doubt at
# low doses. At dose 10 we said nothing of the level, and the doubt rightly stays.
#
# ## Which answers depend on the prior?
#
# `compare_priors` made those three fits, and asked each two questions: how much higher the response
# is at dose 6 than at 4, and what it is at dose 1 (`row 0`). `shift` is how far an answer is from
# the first prior's, in half-widths of the narrowest interval.

# %%
print(priors.table.round(2))
print(priors.message)

# %% [markdown]
# The rows settle the first question, whichever prior we take. The second is outside them, and its
# interval is mostly the prior's work. A report should say which kind each of its numbers is.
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
# The two real inputs get the two largest scales. The default prior of `uq.BNN` also learns a scale
# for each input, with a lighter tail.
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
# **4.1** A unit sums $n$ independent standardised inputs, with weights of sd $s$. What is the sd of
# the sum? Why does `uq.priors.Normal` divide by $\sqrt{n}$?


# %%
def sd_of_sum(n, s): ...


check("4.1", sd_of_sum=sd_of_sum)

# %% [markdown]
# **4.2** You know that the dose cannot harm germination, and that it may help a lot. Rewrite the
# model to say so, and look at its curves. Then fit it to the trays. Is the conflict gone?


# %%
def helpful_dose(x, y=None): ...


check("4.2", model=helpful_dose)

# %% [markdown]
# **4.3** A battery's capacity never rises with the column `cycles`. When new it is 100 percent,
# give or take 2. Write a `uq.BNN` that knows both.

# %%
check("4.3", model=...)

# %% [markdown]
# [Worked solutions](solutions/04_your_own_priors.ipynb)
