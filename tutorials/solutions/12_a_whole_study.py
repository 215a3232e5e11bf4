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
# # Solutions to lesson 12. A whole study
#
# The exercises are at the end of [the lesson](../12_a_whole_study.ipynb). This notebook runs by
# itself.
#
# ## 1. From a coefficient to a percentage
#
# Adding $b$ to $\log \mu$ multiplies $\mu$ by $e^b$. That is a rising function, so it carries the
# ends of an interval over too.

# %%
import numpy as np
import pandas as pd
import pyro.distributions as dist
from course import DATA, check

import pyrouq as uq


def percent(coefficient):
    return 100 * (np.exp(coefficient) - 1)


check("12.1", percent=percent)

people = pd.read_csv(DATA / "rand_hie.csv")
rows = people.iloc[np.random.default_rng(0).permutation(len(people))[:1200]]
x, y = rows.drop(columns="visits"), rows["visits"]
model = uq.BNN(hidden=[], head=uq.heads.NegativeBinomial(), prior=dist.Normal(0.0, 1.0))
fit = uq.fit(model, x, y, method=uq.NUTS(draws=1500, warmup=500), seed=0)
plans = percent(fit.summary().filter(like="plan", axis=0)[["mean", "lower", "upper"]])
print(plans.round())

# %% [markdown]
# Paying 95% of the bill cuts visits by some two fifths.
#
# ## 2. Ten visits or more
#
# The cdf gives the chance of *at most* a value, so we need it at 9.

# %%
person = pd.DataFrame([["free", "A", 55, "female", "poor", 25.0, 6.0]], columns=x.columns)
pred = fit.predict(person)
chance = 1 - pred.cdf(9).item()
print(f"Mean {pred.mean.item():.1f}; the chance of 10 or more is {chance:.0%}")
check("12.2", pred=pred, chance=chance)

# %% [markdown]
# The mean alone could not have told us. The chance takes in both the scatter among such people and
# our doubt about the coefficients.
#
# ## 3. Causes

# %%
check("12.3", columns=["plan"])

# %% [markdown]
# Only the plan was assigned by lot, so only the plan is unrelated to all that we did not record.
# For any other column, a contrast compares people who may differ in other ways too. Its interval
# has no room for that error, and more rows would not shrink it.
