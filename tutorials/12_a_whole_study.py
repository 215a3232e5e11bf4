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
# After this lesson you can:
#
# - take a real table from its file to a report;
# - choose a head for counts, and show that the choice matters;
# - say what an input does, with an interval, and whether that is a cause.
#
# ## The question
#
# Do people see a doctor less often when they must pay for it? In the 1970s the RAND Health
# Insurance Experiment assigned American families to insurance plans by lot. Under some, care was
# free. Under others, the family paid 25%, 50% or 95% of each bill, up to a yearly cap. We have
# 2,390 adults, and their visits to a doctor in the first year. The [outline](README.md#data)
# describes the columns.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro.distributions as dist
from course import DATA, check

import pyrouq as uq

people = pd.read_csv(DATA / "rand_hie.csv")
print(people.head(3))

x, y = people.drop(columns="visits"), people["visits"]
train, choose, test = np.split(np.random.default_rng(0).permutation(len(x)), [1200, 1800])
x_train, x_choose, x_test = x.iloc[train], x.iloc[choose], x.iloc[test]
y_train, y_choose, y_test = y.iloc[train], y.iloc[choose], y.iloc[test]
print(y_train.groupby(x_train["plan"]).agg(["size", "mean", "var", "max"]).round(1))

# %% [markdown]
# Before looking, we set rows aside: 1,200 to fit, 600 to choose among models, and the rest for one
# final test. The table goes in as it is, with its text and its units.
#
# ## Choose a head
#
# Visits are counts. A Gaussian would predict negative ones. The Poisson is the textbook choice, but
# its variance equals its mean, and here the variance is several times the mean. The *negative
# binomial* gives each person a rate of their own, around the mean $\mu$ for people like them:
#
# $$\log \mu = a + b^\top x, \qquad \mathrm{Var}(y) = \mu + \mu^2 / r.$$
#
# We fit both as linear models, which one should always try, and then a small net. On the log scale
# a coefficient of 1 nearly triples the visits, so a prior sd of 1 is wide.

# %%
counts, prior = uq.heads.NegativeBinomial(), dist.Normal(0.0, 1.0)
nuts = uq.NUTS(draws=1500, warmup=500)
quick = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=30)
candidates = {
    "Poisson": (uq.BNN(hidden=[], head=uq.heads.Poisson(), prior=prior), nuts),
    "negative binomial": (uq.BNN(hidden=[], head=counts, prior=prior), nuts),
    "net": (uq.BNN(hidden=[8], head=counts), quick),
}
fits = {
    name: uq.fit(model, x_train, y_train, method=method, seed=0)
    for name, (model, method) in candidates.items()
}
preds = {name: fit.predict(x_choose, draws=100, seed=0) for name, fit in fits.items()}
table = uq.compare(preds, y=y_choose)
print(table[["nll", "diff", "diff_se", "rmse", "coverage_90"]].round(3))

seen = np.bincount(y_choose.clip(upper=15)) / len(y_choose)
_, axes = plt.subplots(1, 2, figsize=(10, 3.3), sharey=True, layout="constrained")
for ax, name in zip(axes, ("Poisson", "negative binomial"), strict=True):
    simulated = preds[name].sample(50, seed=0).values.clip(max=15).astype(int).ravel()
    ax.bar(range(16), seen, color="0.8", label="seen")
    ax.plot(np.bincount(simulated) / simulated.size, "o-", label="simulated")
    ax.set(title=name, xlabel="visits (15 is 15 or more)", ylabel="share of people")
    ax.legend()
plt.show()

# %% [markdown]
# The Poisson expects too few people who never go, and too few who go very often. Its NLL is far
# worse, though its RMSE is about the same. The net and the linear negative binomial are nearly
# level, so we take the one that is easier to read.
#
# ## Check the fit, and read it
#
# We shall quote this model's parameters, so it must meet lesson 6's standard: R-hat under 1.01, and
# an ESS over 400.

# %%
fit = fits["negative binomial"]
print(fit.diagnose())
summary = fit.summary()
print(summary[["mean", "lower", "upper", "r_hat", "ess_bulk"]].round(3).to_string())

# %% [markdown]
# It does. Each line adds to the log of the mean, and each level is set against the first of its
# column.
#
# ## What does an input do?
#
# Few readers think in logs. `effect` answers in visits: it puts *everyone* on one plan, leaves the
# rest of their row as it is, and averages the predictions. It does that for each draw, which gives
# the interval. `contrast` subtracts two such averages within each draw. Unlike a coefficient, both
# mean the same for any model, even a net.

# %%
_, axes = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
uq.plots.effect(fit, "plan", draws=400, ax=axes[0])
uq.plots.effect(fit, "diseases", by="sex", draws=400, ax=axes[1])
plt.show()

saved = pd.concat({name: one.contrast("plan", "pays 95%", "free") for name, one in fits.items()})
print(saved.droplevel(1).round(2))

# %% [markdown]
# Paying nearly the whole bill removes one to two visits a year, of about four. The net agrees, so
# this is no artefact of a straight line. The plans were assigned by lot, so we may call it a cause.
# The curve for `diseases` only describes: nobody was assigned those.
#
# Which columns help to *predict* is another question. `importance` scrambles each in held-out rows,
# and sees how far the score falls.

# %%
importance = uq.checks.importance(fit, x_choose, y_choose, draws=100)
uq.plots.importance(importance)
plt.show()

# %% [markdown]
# The plan has a clear effect on the average, and still adds only a few hundredths of a nat for one
# person. No column adds much.
#
# ## The final test
#
# Only now do we touch the test rows. `uq.report` runs the checks of lesson 11 and writes one page
# for a reader. `report.save("visits.html")` would keep it, and in Jupyter `report` by itself shows
# it.

# %%
report = uq.report(fit, x_test, y_test, title="Visits to a doctor")
print(report.verdict)
for finding in report.findings:
    if finding.status in ("bad", "caution"):
        print("-", finding.message)

parts = fit.predict(x_test, draws=200, seed=0).decompose().mean("row")
epistemic_share = float(parts.epistemic_var / parts.total_var)
print(f"Epistemic share of the variance: {epistemic_share:.1%}")
print(fit.methods_paragraph())

# %% [markdown]
# The verdict is a warning, which belongs in the write-up: a few people go far more often than
# even the negative binomial expects. So use this model for averages, and with care for the heaviest
# users.
#
# Nearly all the variance is aleatoric. More people would narrow the plan's effect, and would not
# help to say who will go. That needs other columns, such as last year's visits.
#
# ## What goes wrong
#
# **The wrong head gives the wrong interval for an effect.** The Poisson's chains converge too, and
# its estimate is much the same. But it takes every visit as independent evidence, when one ill
# person makes twenty.

# %%
width = (saved.upper - saved.lower).droplevel(1)
print("The Poisson passes its diagnostics:", fits["Poisson"].diagnose().ok)
print(f"Its interval is {width['Poisson'] / width['negative binomial']:.0%} as wide")

# %% [markdown]
# **A model answers whatever it is asked.** The experiment had nobody over 62. Each prediction says
# whether its row is unlike the training rows.

# %%
asked = x_test.iloc[[0, 0]].assign(age=[40, 90]).reset_index(drop=True)
answer = fit.predict(asked)
print(answer.to_dataframe()[["mean", "unusual"]].round(2))
print(answer.notice)

# %% [markdown]
# **No check sees what is not in the table.** Members of one family shared a plan, and we treated
# them as independent, so our intervals are somewhat narrow. People who refused their plan or left
# it are missing. A report must say such things in words. The next lesson shows how to model groups
# like those families.
#
# ## Exercises
#
# **12.1** Write the change in the mean, in percent, that a coefficient on the log scale stands for.
# Apply it to the plans in `summary`.


# %%
def percent(coefficient): ...


check("12.1", percent=percent)

# %% [markdown]
# **12.2** A clinic follows up those who may need ten visits or more. What is that chance for this
# person?

# %%
person = pd.DataFrame([["free", "A", 55, "female", "poor", 25.0, 6.0]], columns=x.columns)

check("12.2", pred=fit.predict(person), chance=...)

# %% [markdown]
# **12.3** `contrast` gives a number for any column. List the columns for which this study lets you
# call it the effect of changing that column.

# %%
check("12.3", columns=...)

# %% [markdown]
# [Worked solutions](solutions/12_a_whole_study.ipynb)
