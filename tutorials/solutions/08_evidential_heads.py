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
# # Solutions to lesson 8. Evidential heads, and where they mislead
#
# The exercises are at the end of [the lesson](../08_evidential_heads.ipynb). This notebook runs by
# itself.
#
# ## 1. The total
#
# A Student-t with $d$ degrees of freedom has the variance $\text{scale}^2\, d / (d - 2)$. With
# $d = 2\alpha$,
#
# $$\frac{\beta(1 + \nu)}{\alpha\nu} \cdot \frac{\alpha}{\alpha - 1}
# = \frac{\beta}{\alpha - 1} + \frac{\beta}{\nu(\alpha - 1)}.$$
#
# The epistemic share is $1 / (1 + \nu)$. It depends only on the one number that the likelihood
# leaves free.

# %%
import matplotlib.pyplot as plt
import pandas as pd
from course import check

import pyrouq as uq

check("8.1", share=lambda nu: 1 / (1 + nu))

# %% [markdown]
# ## 2. The penalty

# %%
toy = uq.datasets.changing_noise(400)
method = uq.MAP(steps=1500)
share = {}
for strength in (0.0, 0.01, 0.3):
    model = uq.BNN(hidden=[16], head=uq.heads.Evidential(regularizer=strength))
    parts = uq.fit(model, toy.x, toy.y, method=method, seed=0).predict().decompose()
    share[strength] = float((parts.epistemic_var / parts.total_var).mean())
print(pd.Series(share, name="epistemic share").round(2))
check("8.2", shares=list(share.values()))

# %% [markdown]
# The share rises with the penalty, on the very same rows. The penalty pushes $\nu$ down, and the
# likelihood does not push back. It settles the split, but by your choice of a constant.
#
# ## 3. The experiments

# %%
model = uq.BNN(hidden=[16], head=uq.heads.Evidential())
split = uq.checks.disentanglement(model, toy.x, toy.y, method=method)
print(split)
noisier = split.table.loc["label noise"]
check("8.3", aleatoric=noisier.aleatoric_ratio, epistemic=noisier.epistemic_ratio)
uq.plots.disentanglement(split)
plt.show()

# %% [markdown]
# The check fails. With less data the epistemic part does not rise as it should, and noise added to
# the labels raises it, though that noise is aleatoric by construction.
