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
# # 8. Evidential heads, and where they mislead
#
# After this lesson you can:
#
# - explain how one pass of one net can report both kinds of uncertainty;
# - show that the data do not determine that split;
# - test any method's split by experiment.
#
# The method is from Amini et al. (2020), and for classes Sensoy et al. (2018). Daniel (2022)
# presents it with a caution. The objection is developed by Meinert et al. (2023).
#
# ## The idea
#
# A posterior over weights is dear. An evidential net skips it, and outputs a distribution over the
# Gaussian's own parameters:
#
# $$\sigma^2 \sim \text{InverseGamma}(\alpha, \beta), \qquad
# \mu \sim \mathcal{N}(\gamma, \sigma^2/\nu),
# \qquad y \sim \mathcal{N}(\mu, \sigma^2).$$
#
# The four numbers $\gamma, \nu, \alpha, \beta$ are functions of $x$. Think of $\nu$ as the number
# of rows that the net claims to have seen there. The split can then be read off:
#
# $$\text{aleatoric} = \mathrm{E}[\sigma^2] = \frac{\beta}{\alpha - 1}, \qquad
# \text{epistemic} = \mathrm{Var}[\mu] = \frac{\beta}{\nu(\alpha - 1)}.$$

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from course import check
from scipy import stats

import pyrouq as uq


def train(x, y, seed=0):
    model = uq.BNN(hidden=[16], head=uq.heads.Evidential())
    return uq.fit(model, x, y, method=uq.MAP(steps=1500), seed=seed)


toy, test = uq.datasets.changing_noise(400), uq.datasets.changing_noise(500, seed=1)
fit = train(toy.x, toy.y)
grid = np.linspace(-2, 2, 100)
uq.plots.bands(fit.predict(grid), grid, data=(toy.x, toy.y), truth=np.sin(2 * grid))
plt.show()

pred = fit.predict(test.x)
covered = uq.score(pred, test.y)["coverage_90"]
print(f"The 90% band holds {covered:.0%} of new rows")
print(pred.decompose().attrs["caveat"])

# %% [markdown]
# `uq.fit` warns whenever one net has few rows for each weight, and asks for a check on held-out
# rows. This one passes: the outer band holds about the share that it should. But look at the blue
# band. With 400 rows, are we really that unsure of the mean?
#
# ## What the data can see
#
# Integrate out $\mu$ and $\sigma^2$, and $y$ has a Student-t distribution:
#
# $$y \sim t_{2\alpha}\left(\gamma,\ \text{scale}^2 = \frac{\beta (1 + \nu)}{\alpha \nu}\right).$$
#
# That has three parameters, and the net gives four. Choose any $\nu$, adjust $\beta$ to keep the
# scale, and no row can tell the difference.

# %%
alpha, scale = 3.0, 0.5
rows = np.random.default_rng(0).normal(0, 0.6, 1000)
same = {}
for nu in (0.01, 1.0, 100.0):
    beta = scale**2 * alpha * nu / (1 + nu)
    marginal = stats.t(2 * alpha, 0, np.sqrt(beta * (1 + nu) / (alpha * nu)))
    same[f"nu = {nu:g}"] = {
        "log-likelihood": marginal.logpdf(rows).sum(),
        "aleatoric": beta / (alpha - 1),
        "epistemic": beta / (nu * (alpha - 1)),
    }
same = pd.DataFrame(same).T
print(same.round(3))

# %% [markdown]
# One likelihood goes with a split that is 99% epistemic, and with one that is 99% aleatoric. So the
# split that a trained net reports comes from its start, its weight decay and any penalty that was
# added.
#
# ## What goes wrong
#
# Epistemic uncertainty is, by definition, what more rows remove. So give the net sixteen times as
# many, and do the same for a BNN.

# %%
quick = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=30)
bnn = uq.BNN(hidden=[16], head=uq.heads.Heteroscedastic())
big = uq.datasets.changing_noise(1600)
doubt = {}
for n in (100, 1600):
    x, y = big.x[:n], big.y[:n]
    fits = {
        "evidential": train(x, y),
        "BNN": uq.fit(bnn, x, y, method=quick, seed=0),
    }
    doubt[n] = {
        name: fit.predict(grid).decompose().epistemic_var ** 0.5 for name, fit in fits.items()
    }

_, axes = plt.subplots(1, 2, figsize=(10, 3.3), sharey=True, layout="constrained")
for ax, name in zip(axes, ("evidential", "BNN"), strict=True):
    for n in doubt:
        ax.plot(grid, doubt[n][name], label=f"{n} rows")
    ax.plot(grid, toy.truth(grid).sd, "k:", label="true noise sd")
    ax.set(title=name, xlabel="x", ylabel="epistemic sd")
    ax.legend()
plt.show()

# %% [markdown]
# The BNN's epistemic sd falls to under half. The evidential one hardly moves, and has the shape of
# the noise: it is a share of the aleatoric uncertainty under another name.
#
# Use an evidential head as a cheap Student-t predictor, and trust its total once you have checked
# it. Do not use its split to decide where to collect data.
#
# ## Exercises
#
# **8.1** Show that the two parts add up to the variance of the Student-t. Then write the epistemic
# share of that variance. It needs only one of the net's four numbers.


# %%
def epistemic_share(nu): ...


check("8.1", share=epistemic_share)

# %% [markdown]
# **8.2** Amini et al. add a penalty on evidence where the error is large:
# `Evidential(regularizer=...)`. Give the mean epistemic share on `toy` with 0, 0.01 and 0.3.

# %%
check("8.2", shares=[..., ..., ...])

# %% [markdown]
# **8.3** `uq.checks.disentanglement` runs this lesson's experiment and three more. Run it on the
# evidential net. By what ratio does each part move when noise is added to the labels? Which of them
# should not have?

# %%
check("8.3", aleatoric=..., epistemic=...)

# %% [markdown]
# [Worked solutions](solutions/08_evidential_heads.ipynb)
