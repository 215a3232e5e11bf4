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
# # 12. A whole study
#
# After this lesson you can take a problem from its data to a report: choose a head and a method,
# compare, test the split, and say where the result stops being valid.
#
# The problem follows the gamma spectroscopy case of Daniel (2022), on a much simpler simulated
# detector. The tests of the split follow Remarks 4, 5 and 7 of Del Corso et al. (2025).
#
# ## The question
#
# A source mixes four isotopes. A detector counts about 300 of its photons, in 24 channels of
# energy. What share comes from each isotope, and how sure can we be?
#
# Before looking, we set rows aside: 400 to fit, 300 to choose among models, and 200 for one final
# test.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyrouq as uq

isotopes = ["Ba-133", "Co-60", "Cs-137", "Na-22"]
toy = uq.datasets.gamma_proportions(900)
x = pd.DataFrame(np.sqrt(toy.x)).add_prefix("channel ")  # Roots of counts have even noise.
y = pd.DataFrame(toy.y, columns=isotopes)
x_train, x_choose, x_test = x[:400], x[400:700], x[700:]
y_train, y_choose, y_test = y[:400], y[400:700], y[700:]

_, ax = plt.subplots(figsize=(7, 3.3), layout="constrained")
for name in isotopes:
    row = y_train[name].idxmax()
    ax.stairs(toy.x[row], np.linspace(0, 1500, 25), label=f"{y.at[row, name]:.0%} {name}")
ax.set(title="The richest source in each isotope", xlabel="energy (keV)", ylabel="photons")
ax.legend()
plt.show()

# %% [markdown]
# ## Choose a head
#
# Shares are positive and add up to 1. A Gaussian knows neither fact. The `Proportions` head
# predicts a Dirichlet distribution, with mean shares $m(x)$ and a concentration $c(x)$:
#
# $$y \sim \text{Dirichlet}(c\, m), \qquad \mathrm{Var}(y_k) = \frac{m_k (1 - m_k)}{c + 1}.$$
#
# ## Choose a method
#
# `uq.advise` gives rules of thumb. They are candidates, and the data decide.

# %%
for choice in uq.advise("regression", rows=400)[:3]:
    print(f"{choice.name}: {choice.reason}")

# %% [markdown]
# We try a linear model, as one always should, one net, and a sampled BNN. A GP is left to you. We
# keep only 60 well-spaced draws, since intervals from a mixture of Dirichlets are slow to compute.

# %%
sampler = uq.MCLMC(chains=4, draws=15, warmup=2000, thin=200)
linear = uq.BNN(hidden=[], head=uq.heads.Proportions())
net = uq.BNN(hidden=[8], head=uq.heads.Proportions())
candidates = {
    "linear": (linear, "laplace"),
    "one net": (net, uq.MAP(steps=1500)),
    "BNN": (net, sampler),
}
fits = {
    name: uq.fit(model, x_train, y_train, method=method, seed=0)
    for name, (model, method) in candidates.items()
}

table = pd.DataFrame(
    {
        name: uq.score(fit.predict(x_choose, draws=60, seed=0), y_choose, metrics=["nll", "rmse"])
        for name, fit in fits.items()
    }
).T
print(table[["nll", "rmse"]].round(3))
fit = fits["BNN"]
print(fit.diagnose())

# %% [markdown]
# One net overfits, as its warning foretold. The linear model and the BNN are about level, so either
# would predict well. We take the BNN, since we want to read the split, and lesson 1 showed that a
# rigid model books its own faults as noise. Its diagnosis finds no problem.
#
# ## Test the split
#
# No held-out score can confirm a split, since rows see only the total. So we experiment. With less
# data the epistemic part should rise. With noisier labels the aleatoric part should. Shifted inputs
# should raise the epistemic part, and a larger net should not lower it.

# %%
split = uq.checks.disentanglement(net, x_train, y_train, method=sampler)
print(split.message)
uq.plots.disentanglement(split)
plt.show()

# %% [markdown]
# Each part moves as it should, so we may read the split.
#
# ## The final test
#
# Only now do we touch the test rows. `uq.report` runs the checks of lesson 11 and writes one page
# for a reader. `report.save("spectra.html")` would keep it, and in Jupyter `report` by itself shows
# it.

# %%
report = uq.report(fit, x_test, y_test, title="Shares of four isotopes")
print(report.verdict)
for finding in report.findings:
    if finding.status in ("bad", "caution"):
        print("-", finding.message)

# %% [markdown]
# The report has objections, and they point at our head. A Dirichlet has one concentration for all
# four shares, so it cannot know that one isotope is harder than the rest. Na-22 is: its lines lie
# near those of Cs-137 and Co-60. The compromise leaves the others' intervals too wide. We pass that
# on to the reader, and do not tune it away on the test rows. Exercise 3 mends the intervals with
# new ones.
#
# A simulation allows one more check. We know how the spectra were made, so we can compute the best
# possible answer from each, and see how near we came.

# %%
pred, best = fit.predict(x_test), toy.truth(toy.x[700:])
lower, upper = pred.interval(0.9)
_, axes = plt.subplots(1, 4, figsize=(12, 3.2), sharex=True, sharey=True, layout="constrained")
for j, (ax, name) in enumerate(zip(axes, isotopes, strict=True)):
    ax.vlines(y_test[name][:60], lower[:60, j], upper[:60, j], alpha=0.6)
    ax.axline((0, 0), slope=1, color="k", lw=0.8)
    ax.set(title=name, xlabel="true share")
axes[0].set_ylabel("90% interval")
plt.show()

parts = pred.decompose().mean("row")
summary = pd.DataFrame(
    {
        "RMSE": np.sqrt(((pred.mean.values - y_test) ** 2).mean()),
        "best possible": np.sqrt(((best.mean - y_test) ** 2).mean()),
        "coverage": ((lower.values <= y_test) & (y_test <= upper.values)).mean(),
        "epistemic share": (parts.epistemic_var / parts.total_var).values,
    }
)
print(summary.round(3))

# %% [markdown]
# The error is within a quarter of the best possible, and most of the variance is aleatoric. That is
# the practical finding: more training spectra would help a little, and counting more photons would
# help more. Na-22 has the largest error and the lowest coverage, as we suspected.
#
# ## What goes wrong
#
# All of this holds for measurements like the training rows. Suppose that a hurried colleague counts
# for a quarter of the time, and multiplies by four. The spectra look the same on average, and are
# twice as noisy.

# %%
short = 4 * np.random.default_rng(0).binomial(toy.x[700:].astype(int), 0.25)
hurried = fit.predict(pd.DataFrame(np.sqrt(short), x_test.index, x.columns))
metrics = ["rmse", "width_90", "coverage_90"]
after = pd.DataFrame(
    {
        name: uq.score(p, y_test, metrics=metrics)
        for name, p in {"as trained": pred, "hurried": hurried}.items()
    }
).T[metrics]
print(after.round(3))

# %% [markdown]
# The error grows much more than the intervals do, so coverage falls. The model learned the noise of
# 300 photons, and nothing tells it that there were 75. A report must name its conditions, and the
# laboratory must keep measuring known sources.
#
# ## Exercises
#
# 1. The training sources had shares from Dirichlet(2, 2, 2, 2), so few are nearly pure. For a
#    source that is 97% Cs-137, which way will the estimate err?
# 2. Check your answer. To make such spectra, first estimate each isotope's own spectrum from the
#    training rows, by least squares.
# 3. The customer wants guaranteed 95% intervals for each isotope. Provide them. How often do all
#    four hold at once?
#
# [Worked solutions](solutions/12_a_whole_study.ipynb)
