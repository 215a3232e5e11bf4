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
# # Solutions to lesson 4. Priors on functions
#
# The exercises are at the end of [the lesson](../04_your_own_priors.ipynb). This notebook runs by
# itself.
#
# ## 1. Width and the number of inputs
#
# Each term $w_j x_j$ has variance $s^2$, so the sum has sd $s\sqrt{n}$. With $s = 1$ and 100 inputs
# that is 10, and a tanh unit is nearly always stuck at ±1. With $s = \text{scale}/\sqrt{n}$ the
# sum's sd is `scale`, however wide the layer.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from course import check

import pyrouq as uq


def sd_of_sum(n, s):
    return s * np.sqrt(n)


check("4.1", sd_of_sum=sd_of_sum)

# %% [markdown]
# ## 2. A slope that cannot be negative
#
# Give $b$ a distribution on the positive numbers. The sampler respects its support with no more
# work from us.


# %%
def model(x, y=None):
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    b = pyro.sample("b", dist.HalfNormal(3.0))
    with pyro.plate("tray", len(x)):
        pyro.sample("germinated", dist.Binomial(100, logits=a + b * x), obs=y)


check("4.2", model=model)

dose = np.linspace(-1, 1, 10)
curves = uq.prior_predictive(model, dose, draws=40, seed=0).draws["mean"].values
_, ax = plt.subplots(figsize=(6, 3), layout="constrained")
ax.plot(dose, curves.T, color="C0", alpha=0.4)
ax.set(xlabel="dose", ylabel="expected seeds of 100")
plt.show()

# %% [markdown]
# No curve falls, and they range from almost flat to steep.

# %%
germinated = np.random.default_rng(0).binomial(100, 1 / (1 + np.exp(-2 * dose)))
fit = uq.fit(model, dose, germinated, seed=0)
slope, conflict = fit.posterior["b"], uq.checks.prior_sensitivity(fit)
print(f"b = {slope.mean():.2f} ± {slope.std():.2f}")
print(conflict)

# %% [markdown]
# The slope is now consistent with the true 2, and the check passes.
#
# ## 3. A battery
#
# Both statements are in the data's own units. To see them at work, we make up rows from 400 cycles
# on.

# %%
new = uq.priors.Belief({"cycles": 0.0}, mean=100.0, sd=2.0)
battery = uq.BNN(hidden=[8], head=uq.heads.Gaussian(), monotone={"cycles": -1}, beliefs=[new])
check("4.3", model=battery)

x = pd.DataFrame({"cycles": np.linspace(400, 1000, 20)})
y = (100 - 0.02 * x["cycles"] + np.random.default_rng(0).normal(0, 1.5, 20)).rename("capacity")
quick = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=30)
cycles = pd.DataFrame({"cycles": np.linspace(0, 1400, 50)})
pred = uq.fit(battery, x, y, method=quick, seed=0).predict(cycles)
uq.plots.bands(pred, cycles["cycles"], data=(x["cycles"], y))
plt.show()

# %% [markdown]
# The curve starts near 100, though no row is there. On the right nothing holds it but the
# direction, so the band widens, and mostly downwards.
