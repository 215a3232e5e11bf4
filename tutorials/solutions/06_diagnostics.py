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
#
# ## 2. The smallest net

# %%
import arviz as az
import numpy as np
import pyro
import pyro.distributions as dist

import pyrouq as uq


def squared(x, y=None):
    a = pyro.sample("a", dist.Normal(0.0, 3.0))
    square = pyro.deterministic("square", a**2)
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(square, 1.0), obs=y)


y = np.random.default_rng(0).normal(9, 1, 20)
fit = uq.fit(squared, np.zeros(20), y, method=uq.NUTS(chains=8), seed=0)
r_hat = az.rhat(fit.to_arviz(groups=["posterior"]))
print("Each chain's mean of a:", fit.posterior["a"].mean("draw").values.round(1))
print(f"R-hat: {float(r_hat['a']):.2f} for a, {float(r_hat['square']):.2f} for its square")

# %% [markdown]
# Chains settle near +3 or −3, and cannot cross. The sign of $a$ is like the sign of a hidden unit:
# it never converges, and no prediction depends on it. The posterior mean of $a$, though, is
# nonsense. For the same reason, never average a net's weights over chains.
#
# ## 3. One chain

# %%
halves = fit.posterior["a"].values[0].reshape(2, -1)
alone = float(az.rhat(halves))
print(f"R-hat within the first chain: {alone:.2f}")

# %% [markdown]
# It looks perfect. A chain knows nothing of a mode that it never saw. Only chains from different
# starts can reveal one, and even they may all miss it.
