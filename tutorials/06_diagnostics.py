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
# - read R-hat, effective sample size, divergences and Pareto k;
# - recognise four common failures in an ArviZ plot, and cure each;
# - explain why a net's weights fail these tests, and what to test in their place.
#
# The diagnostics and their limits are those of Vehtari et al. (2017, 2021). The schools are from
# Rubin (1981).
#
# ## The idea
#
# A chain is right in the long run, and we stop it early. So we run several, from different starts,
# and look for signs that it was too early.
#
# - **R-hat** is about $\sqrt{\text{variance of all draws} / \text{variance within a chain}}$. It is
#   1 if the chains agree. Ask for under 1.01.
# - The **effective sample size** (ESS) is the number of independent draws that ours are worth. The
#   Monte Carlo error of a mean is $\mathrm{sd}/\sqrt{\mathrm{ESS}}$. Ask for over 400, which makes
#   that 0.05 sd, and is enough for R-hat itself to be steady. Nets get a rule of their own.
# - A **divergence** is a path of NUTS that flew off, where the posterior curves too sharply for its
#   step. Ask for none.
#
# ## A funnel
#
# Eight schools tried a coaching programme. Each reports an effect and its standard error. We take
# the true effects $\theta_j$ to come from one population, with mean $\mu$ and sd $\tau$.
# `reparam=False` turns off a cure that NUTS would otherwise try by itself, and a low
# `target_accept` lengthens its steps, so that the symptoms are plain.

# %%
import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from course import check

import pyrouq as uq

effect = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
error = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def centred(error, effect=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    pyro.deterministic("log_tau", tau.log())
    with pyro.plate("school", len(error)):
        theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("effect", dist.Normal(theta, error), obs=effect)


bad = uq.fit(centred, error, effect, method=uq.NUTS(target_accept=0.7, reparam=False), seed=0)

# %% [markdown]
# `uq.fit` warns by itself, and `bad.diagnose()` has the details. To look further, give `bad.idata`
# to ArviZ.

# %%
print(az.summary(bad.idata, var_names=["mu", "tau"], kind="diagnostics"))
az.plot_trace(bad.idata, var_names=["mu", "log_tau"])
plt.gcf().set(size_inches=(10, 4.5), layout_engine="constrained")
plt.show()

# %% [markdown]
# A sound trace is an even band of noise, as that of $\mu$ nearly is. That of $\log \tau$ wanders,
# and lingers at the bottom of its range. The black ticks mark divergences, and most come where
# $\tau$ is small. Its ESS is far under 400.
#
# Where $\tau$ is small, all the $\theta_j$ are squeezed together, so the posterior is a funnel. No
# one step size suits both its mouth and its neck. The cure is to write the same model in other
# coordinates: $\theta_j = \mu + \tau z_j$, with $z_j \sim \mathcal{N}(0, 1)$. We also
# shorten the steps, with a high `target_accept`.


# %%
def non_centred(error, effect=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", len(error)):
        theta = pyro.deterministic("theta", mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)))
        pyro.sample("effect", dist.Normal(theta, error), obs=effect)


good = uq.fit(non_centred, error, effect, method=uq.NUTS(target_accept=0.99), seed=0)
print(good.diagnose())

small_tau = {}
_, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharex=True, sharey=True, layout="constrained")
for ax, name, data in zip(axes, ("centred", "non-centred"), (bad.idata, good.idata), strict=True):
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
# differ, which is just what one would want to know. Left to itself, `uq.fit` makes this change of
# coordinates for you when draws diverge, and says so.
#
# ## A mixture that switches labels
#
# A hundred fish are of two ages, and we have only their lengths. Each has a discrete latent, its
# `age`, which `uq.fit` sums out.


# %%
def two_ages(means, fish, length):
    with pyro.plate("fish", len(fish)):
        age = pyro.sample("age", dist.Bernoulli(0.5))
        pyro.sample("length", dist.Normal(means[0] + age * (means[1] - means[0]), 1.0), obs=length)


def unordered(fish, length=None):
    means = [pyro.sample(name, dist.Normal(10.0, 5.0)) for name in ("first", "second")]
    two_ages(means, fish, length)


fish = np.arange(100)
length = np.random.default_rng(0).normal(np.where(fish % 2, 8.0, 13.0), 1.0)
switching = uq.fit(unordered, fish, length, method=uq.NUTS(chains=6), seed=0)
az.plot_trace(switching.idata, var_names=["first", "second"])
plt.gcf().set(size_inches=(10, 3.5), layout_engine="constrained")
plt.show()

# %% [markdown]
# Each chain is steady, and they disagree. Nothing in the model says which age is "first", so the
# posterior has two equal modes, and more draws would not help. The mean of `first` over all chains
# is the length of neither age. The cure is to say what the labels mean: the second age is longer.


# %%
def ordered(fish, length=None):
    first = pyro.sample("first", dist.Normal(10.0, 5.0))
    second = pyro.deterministic("second", first + pyro.sample("growth", dist.HalfNormal(7.0)))
    two_ages([first, second], fish, length)


settled = uq.fit(ordered, fish, length, method=uq.NUTS(chains=6), seed=0)
az.plot_trace(settled.idata, var_names=["first", "second"])
plt.gcf().set(size_inches=(10, 3.5), layout_engine="constrained")
plt.show()
ages = pd.concat(
    {
        name: az.summary(fit.idata, var_names=["first", "second"])[["mean", "sd", "r_hat"]]
        for name, fit in {"unordered": switching, "ordered": settled}.items()
    }
)
print(ages)

# %% [markdown]
# Now the chains agree, and are near the true 8 and 13.
#
# ## An influential row
#
# `az.loo` estimates how well each row would be predicted had it been left out. It does not refit,
# but reweights the draws by $1 / p(y_i \mid w)$. If the posterior without row $i$ is far from the
# one with it, a few draws take all the weight. **Pareto k** measures that, and over about 0.7 the
# estimate fails. Below, the true slope is 1, and the last of 30 readings was mistyped.


# %%
def regression(errors):
    def model(x, y=None):
        a = pyro.sample("a", dist.Normal(0.0, 10.0))
        b = pyro.sample("b", dist.Normal(0.0, 10.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("row", len(x)):
            pyro.sample("y", errors(a + b * x, noise), obs=y)

    return model


gaussian = regression(dist.Normal)
student = regression(lambda mean, noise: dist.StudentT(3.0, mean, noise))
dose = np.linspace(-1, 1, 30)
reading = dose + 0.2 * np.random.default_rng(0).normal(size=30)
mistyped = np.append(reading[:-1], reading[-1] - 4)

lines = {
    "Gaussian": uq.fit(gaussian, dose, mistyped, seed=0),
    "Student-t": uq.fit(student, dose, mistyped, seed=0),
}
loo = {name: az.loo(fit.idata, pointwise=True) for name, fit in lines.items()}
az.plot_khat(loo["Gaussian"], threshold=0.7)
plt.gcf().set_size_inches(7, 3.5)
plt.show()

# %% [markdown]
# One row stands far above the rest. Look it up first: it may be a slip, or the most interesting row
# that you have. If such errors are part of the process, give the noise heavy tails.

# %%
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, (name, fit) in zip(axes, lines.items(), strict=True):
    uq.plots.bands(fit.predict(dose), dose, data=(dose, mistyped), truth=dose, ax=ax)
    ax.set_title(f"{name}: largest k {loo[name].pareto_k.max():.2f}")
    print(f"{name}: slope {fit.posterior['b'].mean():.2f} ± {fit.posterior['b'].std():.2f}")
plt.show()
ranking = az.compare(loo)
print(ranking.iloc[:, :5].round(1))

# %% [markdown]
# That one row tilts the Gaussian's line, and widens its band everywhere. Under the Student-t no row
# is in charge, and the slope returns to about 1. `az.compare` puts it first by `elpd`, the summed
# log density of the left-out rows. The Gaussian's own figure is not to be trusted, because of that
# k.
#
# ## An overconfident guide
#
# Variational inference fits a simple distribution, the *guide*. It has no chains, so R-hat cannot
# catch a poor one. We fit the correct readings with the dose measured from another origin, which
# ties the intercept to the slope.

# %%
methods = {"NUTS": "nuts", "mean-field": uq.SVI("meanfield"), "full-rank": uq.SVI("fullrank")}
guides = {
    name: uq.fit(gaussian, dose + 3, reading, method=method, seed=0)
    for name, method in methods.items()
}
slopes = {name: fit.posterior["b"].values.reshape(1, -1)[:, :1000] for name, fit in guides.items()}
az.plot_forest(az.convert_to_dataset(slopes), combined=True, textsize=10)
plt.gcf().set_size_inches(7, 2.5)
plt.xlabel("slope")
plt.show()
print(pd.Series({name: draws.std() for name, draws in slopes.items()}, name="sd of b").round(3))

# %% [markdown]
# Mean-field has the right centre and a fraction of the width, and `uq.fit` warns of it by the test
# of lesson 5. A full-rank guide can follow the correlation, and recovers most of the width.
# Centring the dose would have cured it too.
#
# ## Why a net's weights do not converge
#
# Take a net with one hidden layer, $f(x) = \sum_k v_k \tanh(w_k x + b_k) + c$. Swap two units, and
# $f$ is the same. Flip the signs of $v_k$, $w_k$ and $b_k$, and it is the same again. With 8 units,
# each mode of the posterior has $8! \times 2^8$ copies, which is about ten million. Chains that sit
# in different copies disagree about every weight, and agree about $f$.
#
# `fit.idata` leaves such weights out. The full export, `to_arviz()`, has them, and the function at
# the training rows as `f_mean`.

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
# For the same reason a net's ESS seldom reaches 400: each chain counts for little more than one
# draw of whatever sets its mode apart. So `diagnose()` asks a net for only 11 effective draws of
# its predictions. The Monte Carlo error of a predicted mean is then up to $1/\sqrt{11} = 0.3$ of
# its epistemic sd. That will do for a prediction, whose width is mostly noise. It will not do for
# quoting a parameter, or the end of its interval: there, keep to 400.
#
# ## What goes wrong
#
# Diagnostics test the sampler, and say nothing of the model. A straight line through the same wave
# passes them all.

# %%
line = uq.fit(gaussian, x, y, seed=0)
print("The line passes its diagnostics:", line.diagnose().ok)
table = uq.compare({"line": line, "net": net})
print(table.round(2).to_string())

# %% [markdown]
# With no rows given, `uq.compare` makes the same estimate as `az.compare`. The line loses by far.
# Converged is not the same as right.
#
# ## Exercises
#
# **6.1** A posterior sd is 3, and you want its mean to within a Monte Carlo error of 0.05. What ESS
# do you need?

# %%
check("6.1", ess=...)

# %% [markdown]
# **6.2** Fit $y \sim \mathcal{N}(a^2, 1)$ to rows near 9, with eight chains. Give R-hat for $a$,
# for $a^2$, and for $a$ in the two halves of one chain. How is this like a net?

# %%
check("6.2", a=..., square=..., one_chain=...)

# %% [markdown]
# **6.3** This is Neal's funnel. Rewrite it so that a sampler meets no funnel, while `v` and `w`
# keep their distribution.


# %%
def funnel():
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    pyro.sample("w", dist.Normal(0.0, (v / 2).exp()))


check("6.3", model=...)

# %% [markdown]
# [Worked solutions](solutions/06_diagnostics.ipynb)
