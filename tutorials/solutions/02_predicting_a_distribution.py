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
# # Solutions to lesson 2. Predicting a distribution
#
# The exercises are at the end of [the lesson](../02_predicting_a_distribution.ipynb). This notebook
# runs by itself.
#
# ## 1. The pinball loss
#
# Raise $q$ a little. Each $y$ below it costs $1 - \tau$ more per unit, and each above it $\tau$
# less. With $F$ the cdf of $y$,
#
# $$\frac{d}{dq} \mathrm{E}[\ell_\tau] = (1 - \tau) F(q) - \tau (1 - F(q)) = F(q) - \tau.$$
#
# That rises with $q$, so the minimum is where $F(q) = \tau$.

# %%
import numpy as np
import pandas as pd
from course import check

import pyrouq as uq


def pinball(y, q, tau):
    return np.maximum(tau * (y - q), (tau - 1) * (y - q))


check("2.1", pinball=pinball)

# %% [markdown]
# ## 2. Right on average, wrong in places


# %%
def train(head, x, y):
    return uq.fit(uq.BNN(hidden=[16], head=head), x, y, method=uq.MAP(steps=1500), seed=0)


toy, test = uq.datasets.changing_noise(400), uq.datasets.changing_noise(500, seed=1)
pred = train(uq.heads.Gaussian(), toy.x, toy.y).predict(test.x)
thirds = uq.checks.by_group(pred, test.y, by=test.x[:, 0])
print(thirds)
check("2.2", coverage=thirds.table.observed)

# %% [markdown]
# The check cuts $x$ into thirds. The band holds nearly every row on the quiet left, and too few on
# the noisy right. The two faults cancel in the average.
#
# ## 3. Outliers

# %%
spoiled = toy.y + 5 * (np.arange(400) % 20 == 0)
error = {}
for head in (uq.heads.Heteroscedastic(), uq.heads.StudentT()):
    median = train(head, toy.x, spoiled).predict(test.x).quantile(0.5).values
    error[type(head).__name__] = np.sqrt(np.mean((median - test.truth().mean) ** 2))
print(pd.Series(error, name="rms distance from the true curve").round(3))
check("2.3", gaussian=error["Heteroscedastic"], student=error["StudentT"])

# %% [markdown]
# The Student-t stays much nearer. A Gaussian's loss grows with the square of an error, so far rows
# pull hardest. A Student-t's grows with its logarithm, so they hardly pull at all.
