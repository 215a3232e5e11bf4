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
# # 6. Diagnostics with ArviZ
#
# After this lesson you can:
#
# - read R-hat, effective sample size and divergences;
# - mend a model that a sampler cannot explore;
# - explain why a net's weights fail these tests, and what to test in their place.
#
# The diagnostics and their limits are those of Vehtari et al. (2021). The schools are from Rubin
# (1981).
#
# ## The idea
#
# A chain is right in the long run, and we stop it early. So we run several, from different starts,
# and look for signs that it was too early.
#
# - **R-hat** is about $\sqrt{\text{variance of all draws} / \text{variance within a chain}}$. It is
#   1 if the chains agree. Ask for under 1.01.
# - The **effective sample size** (ESS) is the number of independent draws that ours are worth. The
#   Monte Carlo error of a mean is $\mathrm{sd}/\sqrt{\mathrm{ESS}}$. Ask for over 400.
# - A **divergence** is a path of NUTS that flew off, where the posterior curves too sharply for its
#   step. Ask for none.
#
# ## A fit that fails
#
# Eight schools tried a coaching programme. Each reports an effect and its standard error. We take
# the true effects $\theta_j$ to come from one population, with mean $\mu$ and sd $\tau$.

# %%
import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import pyrouq as uq

effect = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
error = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def centred(error, effect=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(error)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("effect", dist.Normal(theta, error), obs=effect)


bad = uq.fit(centred, error, effect, seed=0)

# %% [markdown]
# `uq.fit` warns by itself, and `bad.diagnose()` has the details. To look further, export to ArviZ.

# %%
bad_data = bad.to_arviz()
print(az.summary(bad_data, var_names=["mu", "tau"], kind="diagnostics"))

# %% [markdown]
# Where $\tau$ is small, all the $\theta_j$ are squeezed together, so the posterior is a funnel. No
# one step size suits both its mouth and its neck. The cure is to write the same model in other
# coordinates: $\theta_j = \mu + \tau z_j$, with $z_j \sim \mathcal{N}(0, 1)$.


# %%
def non_centred(error, effect=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(error)):
        theta = pyro.deterministic("theta", mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)))
        pyro.sample("effect", dist.Normal(theta, error), obs=effect)


good = uq.fit(non_centred, error, effect, method=uq.NUTS(target_accept=0.95), seed=0)
good_data = good.to_arviz()
print(good.diagnose())

small_tau = {}
_, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharex=True, sharey=True, layout="constrained")
for ax, name, data in zip(axes, ("centred", "non-centred"), (bad_data, good_data), strict=True):
    theta, tau = data.posterior["theta"].values[..., 0], data.posterior["tau"].values
    diverged, small_tau[name] = data.sample_stats["diverging"].values, np.mean(tau < 0.5)
    ax.plot(theta[~diverged], tau[~diverged], ".", ms=2, alpha=0.4)
    ax.plot(theta[diverged], tau[diverged], "x", color="C3", ms=4)
    ax.set(yscale="log", xlabel="effect in the first school", ylabel="tau", ylim=(0.01, 50))
    ax.set_title(f"{name}: {diverged.sum()} divergences (crosses)")
plt.show()
print(pd.Series(small_tau, name="share of draws with tau under 0.5").round(3))

# %% [markdown]
# The centred chains never get far down the neck. They miss the possibility that the schools hardly
# differ, which is just what one would want to know.
#
# ## Why a net's weights do not converge
#
# Take a net with one hidden layer, $f(x) = \sum_k v_k \tanh(w_k x + b_k) + c$. Swap two units, and
# $f$ is the same. Flip the signs of $v_k$, $w_k$ and $b_k$, and it is the same again. With 8 units,
# each mode of the posterior has $8! \times 2^8$ copies, which is about ten million. Chains that sit
# in different copies disagree about every weight, and agree about $f$.
#
# The export holds that function at the training rows, as `f_mean`.

# %%
rng = np.random.default_rng(0)
x = np.sort(rng.uniform(-2, 2, 200))
y = np.sin(3 * x) + 0.1 * rng.normal(size=200)
method = uq.MCLMC(chains=4, draws=250, warmup=2000, thin=30)
net = uq.fit(uq.BNN(hidden=[8], head=uq.heads.Gaussian()), x, y, method=method, seed=0)
net_data = net.to_arviz(groups=["posterior"])

r_hat = az.rhat(net_data, var_names=["0.weight", "f_mean"])
_, axes = plt.subplots(1, 2, figsize=(10, 3), layout="constrained")
for ax, name in zip(axes, ("0.weight", "f_mean"), strict=True):
    entries = net_data.posterior[name].values.reshape(4, 250, -1)
    ax.plot(entries[..., entries.shape[-1] // 2].T, lw=0.7)
    ax.set(title=f"one entry of {name} (median R-hat {r_hat[name].median():.2f})", xlabel="draw")
plt.show()
print(net.diagnose())

# %% [markdown]
# Each colour is a chain. The weights have an R-hat far above 1.01, and the predictions one near 1.
# So `diagnose()` judges a net by its predictions. On larger nets even those seldom reach 1.01,
# since some modes are different functions and not mere copies. The draws are then an ensemble of
# local posteriors, to be checked on held-out rows.
#
# ## What goes wrong
#
# Diagnostics test the sampler, and say nothing of the model. A straight line through the same wave
# passes them all.


# %%
def straight(x, y=None):
    a, b = pyro.sample("ab", dist.Normal(0.0, 1.0).expand([2]).to_event(1)).unbind(-1)
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(a + b * x, noise), obs=y)


line = uq.fit(straight, x, y, seed=0)
print("The line passes its diagnostics:", line.diagnose().ok)
table = uq.compare({"line": line, "net": net})
print(table.round(2).to_string())

# %% [markdown]
# With no rows given, `uq.compare` estimates from the draws how well each row would be predicted had
# it been left out (PSIS-LOO; Vehtari et al. 2017). The line loses by far. Converged is not the same
# as right.
#
# ## Exercises
#
# 1. A posterior sd is 3, and you want its mean to within a Monte Carlo error of 0.05. What ESS do
#    you need?
# 2. Fit $y \sim \mathcal{N}(a^2, 1)$ to rows near 9. Compute R-hat for $a$ and for $a^2$. How is
#    this like a net?
# 3. Would one chain have shown the trouble? Compute R-hat from the two halves of one.
#
# [Worked solutions](solutions/06_diagnostics.ipynb)
