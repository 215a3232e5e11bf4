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
# # Solutions to lesson 4. Your own priors
#
# The exercises are at the end of [the lesson](../04_your_own_priors.ipynb). This notebook runs by
# itself.
#
# ## 1. Width and the number of inputs
#
# Each term $w_j x_j$ has variance $s^2$, so the sum has sd $s\sqrt{n}$. With $s = 1$ and 100 inputs
# that is 10, and a tanh unit is nearly always stuck at ±1. With $s = \text{scale}/\sqrt{n}$ the
# sum's sd is `scale`, however wide the layer.
#
# ## 2. A slope that cannot be negative
#
# Give $b$ a distribution on the positive numbers. The sampler respects its support with no more
# work from us.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist

import pyrouq as uq


def model(x, y=None):
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    b = pyro.sample("b", dist.HalfNormal(3.0))
    with pyro.plate("tray", len(x)):
        pyro.sample("germinated", dist.Binomial(100, logits=a + b * x), obs=y)


dose = np.linspace(-1, 1, 10)
curves = uq.prior_predictive(model, dose, draws=40, seed=0).draws["mean"].values
_, ax = plt.subplots(figsize=(6, 3), layout="constrained")
ax.plot(dose, curves.T, color="C0", alpha=0.4)
ax.set(xlabel="dose", ylabel="expected seeds of 100")
plt.show()

# %% [markdown]
# No curve falls, and they range from almost flat to steep.
#
# ## 3. The fit

# %%
germinated = np.random.default_rng(0).binomial(100, 1 / (1 + np.exp(-2 * dose)))
fit = uq.fit(model, dose, germinated, seed=0)
slope, check = fit.posterior["b"], uq.checks.prior_sensitivity(fit)
print(f"b = {slope.mean():.2f} ± {slope.std():.2f}")
print(check)

# %% [markdown]
# The slope is now consistent with the true 2, and the check passes.
