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
# # Solutions to lesson 6. Diagnostics with ArviZ
#
# The exercises are at the end of [the lesson](../06_diagnostics.ipynb). This notebook runs by
# itself.
#
# ## 1. The effective sample size
#
# $3 / \sqrt{\mathrm{ESS}} = 0.05$ gives 3,600. Each further digit costs a hundred times as many
# draws.

# %%
import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
from course import check

import pyrouq as uq

check("6.1", ess=(3 / 0.05) ** 2)

# %% [markdown]
# ## 2. The smallest net


# %%
def squared(x, y=None):
    a = pyro.sample("a", dist.Normal(0.0, 3.0))
    square = pyro.deterministic("square", a**2)
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(square, 1.0), obs=y)


y = np.random.default_rng(0).normal(9, 1, 20)
fit = uq.fit(squared, np.zeros(20), y, method=uq.NUTS(chains=8), seed=0)
r_hat = az.rhat(fit.idata)
print("Each chain's mean of a:", fit.posterior["a"].mean("draw").values.round(1))
print(f"R-hat: {float(r_hat['a']):.2f} for a, {float(r_hat['square']):.2f} for its square")

# %% [markdown]
# Chains settle near +3 or −3, and cannot cross. The sign of $a$ is like the sign of a hidden unit:
# it never converges, and no prediction depends on it. The posterior mean of $a$, though, is
# nonsense. For the same reason, never average a net's weights over chains. Would one chain have
# shown the trouble?

# %%
halves = fit.posterior["a"].values[0].reshape(2, -1)
alone = float(az.rhat(halves))
print(f"R-hat within the first chain: {alone:.2f}")
check("6.2", a=r_hat["a"], square=r_hat["square"], one_chain=alone)

# %% [markdown]
# It looks perfect. A chain knows nothing of a mode that it never saw. Only chains from different
# starts can reveal one, and even they may all miss it.
#
# ## 3. Neal's funnel
#
# Sample a standard normal, and scale it afterwards.


# %%
def funnel():
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    pyro.deterministic("w", (v / 2).exp() * pyro.sample("z", dist.Normal(0.0, 1.0)))


check("6.3", model=funnel)

draws = uq.fit(funnel, seed=0).posterior
_, axes = plt.subplots(1, 2, figsize=(9, 3.3), sharey=True, layout="constrained")
for ax, name, title in zip(axes, "zw", ("What NUTS sees", "What we get"), strict=True):
    ax.plot(draws[name].values.ravel(), draws["v"].values.ravel(), ".", ms=2, alpha=0.4)
    ax.set(title=title, xlabel=name, ylabel="v", xlim=(-10, 10))
plt.show()

# %% [markdown]
# NUTS explores two independent Gaussians, and the funnel is made afterwards, neck and all.
