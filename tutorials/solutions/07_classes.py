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
# # Solutions to lesson 7. Classes: entropy and mutual information
#
# The exercises are at the end of [the lesson](../07_classes.ipynb). This notebook runs by itself.
#
# ## 1. Mutual information
#
# Write $\bar p = \mathrm{E}_w[p_w]$. Then
#
# $$H(\bar p) - \mathrm{E}_w[H(p_w)] = \mathrm{E}_w \sum_c p_{w,c} \log \frac{p_{w,c}}{\bar p_c}
# = \mathrm{E}_w[\mathrm{KL}(p_w \,\Vert\, \bar p)].$$
#
# A KL divergence is never negative, and is zero only between equal distributions. So the mutual
# information is zero just when all draws give the same probabilities.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pyro.distributions as dist
from course import check
from scipy import stats
from sklearn.datasets import load_digits

import pyrouq as uq


def information(probs):
    return stats.entropy(probs.mean(0)) - stats.entropy(probs, axis=1).mean()


check("7.1", information=information)

# %% [markdown]
# ## 2. Setting the least sure aside

# %%
images, labels = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(labels))
images, labels = images[order] / 16, labels[order]
x, y, unseen = images[labels < 7], labels[labels < 7], images[labels >= 7]

quick = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=30)
model = uq.BNN(
    hidden=[16], head=uq.heads.Categorical(), prior=dist.Normal(0.0, 1.0), standardize=False
)
pred = uq.fit(model, x[:300], y[:300], method=quick, seed=0).predict(x[300:])

wrong, doubt = pred.label.values != y[300:], pred.entropy().values
kept = doubt <= np.quantile(doubt, 0.9)
print(f"Errors: {wrong.mean():.1%} of all, {wrong[kept].mean():.1%} of those kept")
check("7.2", pred=pred, kept=kept)
uq.plots.risk_coverage(pred, y[300:])
plt.show()

# %% [markdown]
# Checking a tenth at random would remove a tenth of the errors. Checking the least sure removes
# most of them, or all.
#
# ## 3. One net

# %%
point = uq.fit(model, x[:300], y[:300], method=uq.MAP(steps=1000), seed=0)
known, unknown = point.predict(x[300:]), point.predict(unseen)
largest = float(unknown.decompose().epistemic_entropy.max())
auroc = uq.checks.ood_detection(known, unknown, by="total").details["auroc"]
print(f"Largest epistemic entropy: {largest:.3f}. AUROC of total entropy: {auroc:.2f}")
check("7.3", epistemic=largest, auroc=auroc)

# %% [markdown]
# One net cannot disagree with itself, so its epistemic part is zero and detects nothing. Its total
# entropy does well, though, since a 7 or a 9 looks a little like several known digits. Always try
# this cheap baseline before you credit a posterior with a good AUROC.
