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
# # 1. Kinds of uncertainty
#
# After this lesson you can:
#
# - tell *aleatoric* uncertainty, which more rows do not remove, from *epistemic* uncertainty, which
#   they do;
# - compute both from a fit;
# - explain why the split belongs to a model and its inputs, and not to the world.
#
# The two examples follow Remark 1 and Example 1 of Del Corso et al. (2025). Full references are in
# the [course outline](README.md#sources).
#
# ## The idea
#
# A model with parameters $w$ states a distribution $p(y \mid x, w)$. The data $D$ leave many $w$
# plausible, and the posterior $p(w \mid D)$ says how plausible. A prediction averages over them:
#
# $$p(y \mid x, D) = \int p(y \mid x, w)\, p(w \mid D)\, dw.$$
#
# So it is wide for two reasons. Each $w$ expects some scatter, and the different $w$ disagree. If
# $\mu_w$ and $\sigma_w^2$ are the mean and variance under one $w$, the two add up exactly:
#
# $$\mathrm{Var}(y \mid x, D) = \underbrace{\mathrm{E}_w[\sigma_w^2(x)]}_{\text{aleatoric}}
# {} + \underbrace{\mathrm{Var}_w[\mu_w(x)]}_{\text{epistemic}}.$$
#
# ## The dice
#
# Throw $x$ dice and call their sum $y$. We know the answer: the mean is $3.5x$ and the variance is
# $35x/12$. A small neural net does not, and must learn it from 25, 100 or 400 throws.
#
# For now, read `uq.fit` as "draw 400 plausible nets". The sampler is **MCLMC**, microcanonical
# Langevin Monte Carlo. A point travels at constant speed through the space of the net's weights.
# The gradient turns it towards nets that fit, so it spends its time among the plausible ones.
# `quick` sends out 4 such *chains*. Each settles for 2,000 steps, and then keeps every 30th net
# until it has 100. Lesson 5 says more.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from course import check

import pyrouq as uq

quick = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=30)
noisy = uq.BNN(hidden=[8], head=uq.heads.Heteroscedastic())  # It predicts a mean and an sd.
dice = uq.datasets.dice(400)
fits = {n: uq.fit(noisy, dice.x[:n], dice.y[:n], method=quick, seed=0) for n in (25, 100, 400)}

grid = np.linspace(1, 10, 46)
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, n in zip(axes, (25, 400), strict=True):
    uq.plots.bands(
        fits[n].predict(grid), grid, data=(dice.x[:n], dice.y[:n]), truth=3.5 * grid, ax=ax
    )
    ax.set(title=f"{n} throws", xlabel="number of dice", ylabel="sum")
plt.show()

# %% [markdown]
# The blue band is doubt about the mean. It narrows as throws come in. The orange band is for the
# next throw, and stays wide: knowing all about dice does not tell you how they will fall.
# `decompose()` puts numbers on the two parts, here averaged over 1 to 10 dice.

# %%
counts = np.arange(1.0, 11.0)
parts = pd.DataFrame(
    {n: fit.predict(counts).decompose().to_dataframe().mean() for n, fit in fits.items()}
).T
print(parts.round(2))
print(f"True variance of the dice: {np.mean(dice.truth(counts).sd ** 2):.2f}")

# %% [markdown]
# The epistemic variance falls towards zero. The aleatoric variance does not. More rows only
# estimate it better, so it moves towards the true value.
#
# ## The hidden variable
#
# Now the target is a class: whether a third input, $x_3$, is over one half. Nothing about that is
# random. But hide $x_3$, and the best that any model can say is "fifty-fifty".
#
# For classes we measure uncertainty by entropy, in nats: 0 for a sure thing and $\log 2 = 0.69$ for
# a coin toss. Lesson 7 derives its split.

# %%
entropy = {}
for name, reveal in {"x3 hidden": False, "x3 measured": True}.items():
    train = uq.datasets.hidden_variable(400, reveal=reveal)
    test = uq.datasets.hidden_variable(300, seed=1, reveal=reveal)
    pred = uq.fit(uq.BNN(hidden=[8]), train.x, train.y, method=quick, seed=0).predict(test.x)
    entropy[name] = pred.decompose().to_dataframe().mean()
entropy = pd.DataFrame(entropy).T
print(entropy.round(3))

# %% [markdown]
# With $x_3$ hidden, the model is almost sure that it faces a coin: the uncertainty is near 0.69,
# and nearly all aleatoric. One more column removes most of it. "Irreducible" means irreducible *by
# more rows of the same columns*. That makes the split a guide to action: where the epistemic part
# is large, collect rows, and where the aleatoric part is large, measure something else.
#
# ## What goes wrong
#
# The epistemic part measures disagreement among the functions that the model can express. If none
# of them is right, they can all agree and all be wrong. Here is a straight line, fitted to a wave
# with very little noise.

# %%
rng = np.random.default_rng(0)
x = np.linspace(-2, 2, 200)
y = np.sin(2 * x) + 0.05 * rng.normal(size=200)
straight = uq.BNN(hidden=[], head=uq.heads.Gaussian())
line = uq.fit(straight, x, y, method="laplace", seed=0).predict(x)

line_sd = line.decompose().to_dataframe().mean() ** 0.5
print(f"Aleatoric sd {line_sd.aleatoric_var:.2f}, where the true noise is 0.05")
print(f"Epistemic sd {line_sd.epistemic_var:.2f}")
uq.plots.bands(line, x, data=(x, y))
plt.show()

# %% [markdown]
# The line books its own failure as noise, at over ten times the true level, and reports little
# doubt. Check that a model fits before you read its split.
#
# ## Exercises
#
# Put your answer in place of each `...`, and run the cell. `check` says whether it is right, and if
# not, what is wrong.
#
# **1.1** Derive the split of the variance at the top of this lesson. Then write it: given each
# draw's mean and sd for one row, return the aleatoric and the epistemic variance.


# %%
def split(means, sds): ...


check("1.1", split=split)

# %% [markdown]
# **1.2** Ask the model with 400 throws about 5 dice and about 20. By what factor does each variance
# grow? Does the interval for the mean cover the truth?

# %%
check("1.2", aleatoric=..., epistemic=...)

# %% [markdown]
# **1.3** Measure $x_3$ with an error of sd 0.2. Guess the mean aleatoric entropy, and then fit it.

# %%
check("1.3", entropy=...)

# %% [markdown]
# [Worked solutions](solutions/01_kinds_of_uncertainty.ipynb)
