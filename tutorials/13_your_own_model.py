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
# # 13. Writing your own model
#
# After this lesson you can:
#
# - pool groups partly, and predict for a group that you have never seen;
# - undo the bias from an input that is measured with error;
# - forecast a series, with intervals that grow as they should.
#
# A packaged model knows only that `y` depends on `x`. Often you know more: how the rows are
# related, and how they were measured. Write that down as a Pyro function (lesson 3), and the rest
# of the course applies as before. The data here are simulated, so that we can mark each model
# against the truth.
#
# ## Groups
#
# We have the crop from 120 fields on 22 farms, and the nitrogen in their soil, standardised. Some
# farms gave a dozen fields, and some two.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from course import check

import pyrouq as uq

rng = np.random.default_rng(0)
sizes = pd.Series(np.repeat([12, 8, 2], [4, 6, 12]), list("ABCDEFGHIJKLMNOPQRSTUV"))
true_level = pd.Series(rng.normal(6, 0.5, 22), sizes.index)
fields = pd.DataFrame({"farm": sizes.index.repeat(sizes), "nitrogen": rng.normal(size=120)})
crop = true_level[fields["farm"]].values + fields["nitrogen"] + rng.normal(0, 0.8, 120)

# %% [markdown]
# One level for all farms would ignore their differences. A free level for each would believe
# whatever two fields happen to say. Between these lies *partial pooling*: the levels come from one
# population, whose spread $\tau$ is learned too.
#
# $$\text{level}_j \sim \mathcal{N}(\mu, \tau^2), \qquad
# \text{crop}_i \sim
# \mathcal{N}(\text{level}_{\text{farm}(i)} + b\, \text{nitrogen}_i,\ \sigma^2).$$
#
# We write it non-centred, as in lesson 6. `groups="farm"` turns the labels into codes, and counts
# them in `x["n_farm"]`. `describe` shows how the function was read, and `uq.describe` does so
# before any fit.


# %%
def farm_levels(x):
    mu = pyro.sample("mu", dist.Normal(5.0, 5.0))
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("farm", x["n_farm"]):
        return pyro.deterministic("level", mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)))


def pooled(x, y=None):
    level = farm_levels(x)
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("field", len(x["nitrogen"])):
        pyro.sample("crop", dist.Normal(level[x["farm"]] + slope * x["nitrogen"], noise), obs=y)


fit = uq.fit(pooled, fields, crop, groups="farm", seed=0)
print(fit.describe()[["role"]].T.to_string())
print(fit.summary().loc[["mu", "tau", "slope", "noise"]].round(2).to_string())

# %% [markdown]
# The truth is 6, 0.5, 1 and 0.8, and the chains meet lesson 6's standard. Now set each farm's level
# beside the mean of its own fields.

# %%
levels = fit.posterior["level"]
alone = (crop - float(fit.posterior["slope"].mean()) * fields["nitrogen"]).groupby(fields["farm"])
estimates = pd.DataFrame({"alone": alone.mean(), "pooled": levels.mean(("chain", "draw"))})
errors = estimates.sub(true_level, axis=0).pow(2).mean() ** 0.5
print(errors.rename("rms error").round(2))

_, ax = plt.subplots(figsize=(10, 3.5), layout="constrained")
ax.vlines(sizes.index, *levels.quantile([0.05, 0.95], ("chain", "draw")), alpha=0.4, lw=4)
ax.plot(estimates["pooled"], "o", label="pooled, with 90% interval")
ax.plot(estimates["alone"], "x", label="its own fields alone")
ax.plot(true_level, "k_", ms=12, label="truth")
ax.set_xticks(range(len(sizes)), [f"{farm}\n{n}" for farm, n in sizes.items()])
ax.set(xlabel="farm, and its number of fields", ylabel="level")
ax.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
plt.show()

# %% [markdown]
# Farms with few fields are pulled furthest towards the middle, and on the whole that brings them
# nearer the truth. A farm that we have never seen needs no new code: its level is drawn from the
# population.

# %%
asked = pd.DataFrame({"farm": ["A", "V", "Z"], "nitrogen": 0.0}, ["12 fields", "2 fields", "new"])
parts = fit.predict(asked).decompose().to_dataframe()
print(parts.round(2))

# %% [markdown]
# The noise is the same for all three. The epistemic part grows as we know less of the farm.
#
# ## Measurement error
#
# Suppose now that nitrogen comes from a cheap probe, whose error has an sd of 0.7. A high reading
# is then partly luck, and the crop does not respond to luck. So a regression on the readings finds
# too flat a slope, however many rows it has:
#
# $$b_{\text{found}} = b\, \frac{s^2}{s^2 + 0.7^2},$$
#
# where $s$ is the sd of the true nitrogen. With $s = 1$, that is two thirds of the truth.
#
# The cure is to tell the story as it happened. Each field has a true value, which we do not see.
# The probe and the crop both depend on it.


# %%
def with_error(x, y=None):
    level = farm_levels(x)
    slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
    noise = pyro.sample("noise", dist.LogNormal(-0.2, 0.3))
    centre = pyro.sample("centre", dist.Normal(0.0, 1.0))
    spread = pyro.sample("spread", dist.LogNormal(0.0, 0.3))
    with pyro.plate("field", len(x["nitrogen"])):
        true = pyro.sample("true", dist.Normal(centre, spread))
        pyro.sample("reading", dist.Normal(true, 0.7), obs=x["nitrogen"])
        pyro.sample("crop", dist.Normal(level[x["farm"]] + slope * true, noise), obs=y)


probed = fields.assign(nitrogen=fields["nitrogen"] + rng.normal(0, 0.7, 120))
fits = {
    name: uq.fit(model, probed, crop, groups="farm", method=uq.NUTS(draws=2000), seed=0)
    for name, model in {"readings as exact": pooled, "error modelled": with_error}.items()
}
print(fits["error modelled"].describe().loc[["true", "reading"], "role"])
slopes = pd.DataFrame({name: one.summary().loc["slope"] for name, one in fits.items()}).T
print(slopes.round(2).to_string())

_, ax = plt.subplots(figsize=(7, 3), layout="constrained")
for name, one in fits.items():
    ax.hist(one.posterior["slope"].values.ravel(), 50, density=True, alpha=0.6, label=name)
ax.axvline(1, color="k", label="truth")
ax.set(xlabel="slope", ylabel="posterior density")
ax.legend()
plt.show()

# %% [markdown]
# The first posterior is narrow and misses the truth. The second is wider, and holds it. Note what
# made that possible: we *knew* the probe's error. These rows alone could not tell it from the
# crop's own noise, which is also why the noise now has a firmer prior. For a packaged model,
# `uq.fit(..., x_sd=...)` does the same.
#
# ## A forecast
#
# One farm has read the water in its well each month for five years. The level wanders, and each
# reading has an error:
#
# $$\text{level}_t = \text{level}_{t-1} + \mathcal{N}(0, s^2), \qquad
# y_t \sim \mathcal{N}(\text{level}_t, \sigma^2).$$
#
# Each step is a *state*: a latent that later rows depend on too. `forecast` keeps the fitted steps,
# and draws new ones.


# %%
def wandering(month, y=None):
    start = pyro.sample("start", dist.Normal(20.0, 5.0))
    step_sd = pyro.sample("step_sd", dist.LogNormal(-1.2, 0.5))
    noise = pyro.sample("noise", dist.LogNormal(-0.7, 0.3))
    with pyro.plate("month", len(month)):
        step = pyro.sample("step", dist.Normal(0.0, 1.0))
        pyro.sample("water", dist.Normal(start + step_sd * step.cumsum(0), noise), obs=y)


rng = np.random.default_rng(2)
past, future = np.split(np.arange(84.0), [60])
true_water = 18 + rng.normal(0, 0.3, 60).cumsum()
water = rng.normal(true_water, 0.5)
well = uq.fit(wandering, past, water, method=uq.NUTS(target_accept=0.99, dense=True), seed=0)
ahead = well.forecast(future, seed=0)

_, ax = plt.subplots(figsize=(9, 3.8), layout="constrained")
uq.plots.bands(ahead, future, data=(past, water), ax=ax)
ax.plot(future, ahead.sample(3, seed=0).values.T, color="0.4", lw=0.7)
ax.set(title="A forecast, and three of its paths", xlabel="month", ylabel="water (m)")
plt.show()
print(ahead.decompose().to_dataframe().iloc[[0, -1]].round(2))

# %% [markdown]
# The band widens with the horizon, and the growth is aleatoric: no amount of the past reveals steps
# that have not been taken. `sample` gives whole paths, for questions about several months at once.
#
# ## What goes wrong
#
# A line with independent errors also fits those five years, and passes every diagnostic. But it
# takes a run of luck for a trend, and 60 linked readings for 60 separate ones.


# %%
def trend(month, y=None):
    start = pyro.sample("start", dist.Normal(20.0, 5.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 0.2))
    noise = pyro.sample("noise", dist.HalfNormal(2.0))
    with pyro.plate("month", len(month)):
        pyro.sample("water", dist.Normal(start + slope * month, noise), obs=y)


line = uq.fit(trend, past, water, seed=0)
print("The line passes its diagnostics:", line.diagnose().ok)
print(line.summary().loc[["slope"]].round(3).to_string())

futures = rng.normal(true_water[-1] + rng.normal(0, 0.3, (2000, 24)).cumsum(1), 0.5)
held = {}
_, ax = plt.subplots(figsize=(7, 3), layout="constrained")
for name, pred in {"wandering level": ahead, "line": line.forecast(future)}.items():
    lower, upper = pred.interval(0.9)
    held[name] = ((lower.values <= futures) & (futures <= upper.values)).mean(0)
    ax.plot(range(1, 25), held[name], label=name)
ax.axhline(0.9, color="k", ls=":")
ax.set(xlabel="months ahead", ylabel="futures in the 90% band", ylim=(0, 1))
ax.legend()
plt.show()

# %% [markdown]
# The line is sure of a trend, and the truth has none. One future could flatter either model, so we
# simulated 2,000. The wandering level keeps near its promise, and the line falls ever further
# short. With real data, hold out the *latest* rows and never a random share:
# `uq.checks.cross_validate(..., time=...)` does.
#
# ## Exercises
#
# **13.1** A farm has $n$ fields. Given $\mu$, $\tau$ and $\sigma$, the posterior mean of its level
# is a weighted average of $\mu$ and its own fields' mean. Write the weight of its own fields.


# %%
def own_weight(n, tau, sigma): ...


check("13.1", weight=own_weight)

# %% [markdown]
# **13.2** Farms may differ in their response to nitrogen too. Copy `pooled`, and give each a slope,
# partly pooled. Do these data support that?


# %%
def varying(x, y=None): ...


check("13.2", model=varying)

# %% [markdown]
# **13.3** The pump fails if a reading is ever under 18 m. What is the chance of that in the next 24
# months? Give the paths that you used, too.

# %%
check("13.3", paths=..., chance=...)

# %% [markdown]
# [Worked solutions](solutions/13_your_own_model.ipynb)
