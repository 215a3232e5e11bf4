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
# # Solutions to lesson 3. A Bayesian neural network by hand, then in one line
#
# The exercises are at the end of [the lesson](../03_a_bnn_by_hand.ipynb). This notebook runs by
# itself.
#
# ## 1. Weight decay
#
# The negative log posterior is $\sum_i (y_i - f(x_i))^2 / 2\sigma^2 + \sum w^2 / 2s^2$, plus a
# constant. Multiply by $2\sigma^2$ to get $\lambda = \sigma^2 / s^2$, which is 0.01 in the lesson.
# Noisier data or a tighter prior both mean more decay.

# %%
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from course import check

import pyrouq as uq


def decay(noise_sd, prior_sd):
    return noise_sd**2 / prior_sd**2


check("3.1", decay=decay)

# %% [markdown]
# ## 2. Unknown noise
#
# It is one more site. All rows share it, so it goes outside the plate.


# %%
def weights(name, *shape):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event(len(shape)))


def network(x, y=None):
    hidden = torch.tanh(x @ weights("w1", 1, 16) + weights("b1", 16))
    mean = hidden @ weights("w2", 16) + weights("b2", 1)
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("row", len(x)):
        return pyro.sample("y", dist.Normal(mean, noise), obs=y)


check("3.2", model=network)

rng = np.random.default_rng(0)
x = np.concatenate([rng.uniform(-2, -0.8, 20), rng.uniform(0.8, 2, 20)])[:, None]
y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=40)
sampler = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=200)
fit = uq.fit(network, x, y, method=sampler, seed=0)
noise = fit.posterior["noise"]
print(f"Noise sd: {noise.mean():.2f} ± {noise.std():.2f}")

# %% [markdown]
# The true 0.1 is within about two sds.
#
# ## 3. Filling the gap

# %%
extra = np.linspace(-0.5, 0.5, 5)
x_more = np.vstack([x, extra[:, None]])
y_more = np.append(y, np.sin(2 * extra) + 0.1 * rng.normal(size=5))
fits = {"before": fit, "after": uq.fit(network, x_more, y_more, method=sampler, seed=0)}

probes = np.array([[0.0], [3.5]])
sds = pd.DataFrame(
    {name: f.predict(probes).decompose().epistemic_var ** 0.5 for name, f in fits.items()},
    ["in the gap", "outside"],
)
print(sds.round(2))
gap, outside = sds.after / sds.before
check("3.3", gap=gap, outside=outside)

# %% [markdown]
# It falls by more than half in the gap, and stays large outside. Rows inform their own
# neighbourhood. Lesson 9 uses that to choose what to measure next.
