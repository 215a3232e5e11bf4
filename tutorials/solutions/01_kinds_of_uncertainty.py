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
# # Solutions to lesson 1. Kinds of uncertainty
#
# The exercises are at the end of [the lesson](../01_kinds_of_uncertainty.ipynb). This notebook runs
# by itself.
#
# ## 1. The law of total variance
#
# Under one $w$, $\mathrm{E}[y^2 \mid w] = \sigma_w^2 + \mu_w^2$. Average over the posterior and
# subtract the squared mean:
#
# $$\mathrm{Var}(y) = \mathrm{E}_w[\sigma_w^2] + \mathrm{E}_w[\mu_w^2] - \mathrm{E}_w[\mu_w]^2
# = \mathrm{E}_w[\sigma_w^2] + \mathrm{Var}_w[\mu_w].$$
#
# Nothing here assumes a Gaussian. Variances add, and standard deviations do not.

# %%
import numpy as np
from course import check
from scipy import stats

import pyrouq as uq


def split(means, sds):
    return np.mean(sds**2), np.var(means)


check("1.1", split=split)

# %% [markdown]
# ## 2. Twenty dice

# %%
quick = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=30)
model = uq.BNN(hidden=[8], head=uq.heads.Heteroscedastic())
dice = uq.datasets.dice(400)
pred = uq.fit(model, dice.x, dice.y, method=quick, seed=0).predict([5.0, 20.0])
parts = pred.decompose().to_dataframe().set_axis(["5 dice", "20 dice"])
lower, upper = pred.interval(0.9, of="mean")
print(parts.round(2))
print(f"90% interval for the mean of 20 dice: {lower[1]:.0f} to {upper[1]:.0f}. Truth: 70")

growth = parts.loc["20 dice"] / parts.loc["5 dice"]
check("1.2", aleatoric=growth.aleatoric_var, epistemic=growth.epistemic_var)

# %% [markdown]
# Both parts grow. Twenty dice do scatter more than five, but the epistemic part grows by far the
# larger factor, since the net never saw more than 10. Its interval holds 70, but is centred near
# 50: a net of tanh units levels off far from its data, and ours was never told that sums keep
# growing. At 40 dice it would miss. Take a large epistemic part as a warning, and not as a bound on
# the error.
#
# ## 3. A noisy measurement
#
# The class is now in doubt only where the reading is within an error or two of one half. So the
# entropy should lie between the lesson's two cases. Bayes' theorem gives it exactly: given a
# reading $r$, $x_3$ is Normal($r$, 0.2) cut off at 0 and 1.

# %%
toy = uq.datasets.hidden_variable(400, reveal=True)
x = toy.x.copy()
x[:, 2] += np.random.default_rng(1).normal(0, 0.2, 400)
pred = uq.fit(uq.BNN(hidden=[8]), x, toy.y, method=quick, seed=0).predict()
fitted = float(pred.decompose().aleatoric_entropy.mean())

below = stats.norm(x[:, 2], 0.2).cdf
exact = stats.bernoulli((below(1) - below(0.5)) / (below(1) - below(0))).entropy().mean()
print(f"Aleatoric entropy: {fitted:.2f} fitted, {exact:.2f} exact")
check("1.3", entropy=fitted)

# %% [markdown]
# The two are close, at about half a coin toss. A better instrument lowers aleatoric uncertainty by
# degrees.
