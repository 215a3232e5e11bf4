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
# # 11. Calibration and conformal prediction
#
# After this lesson you can:
#
# - check whether stated probabilities come true;
# - mend a model that is too sure, with or without a guarantee;
# - explain why a calibrated model can still be useless.
#
# The checks follow the last part of Daniel (2022). Temperature scaling is from Guo et al. (2017).
# Angelopoulos and Bates (2021) is an introduction to conformal prediction.
#
# ## The idea
#
# A model is **calibrated** if its 90% intervals hold 90% of new targets, and likewise at every
# level. For classes, answers given with 70% confidence should be right 70% of the time.
#
# We need three sets of rows: one to fit, one to calibrate, and one to test. The data are the 442
# diabetes patients of Efron et al. (2004), which come with scikit-learn, and the target is how far
# the disease advanced in a year. The model is one net, trained too long.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from course import check
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LogisticRegression

import pyrouq as uq

x, y = load_diabetes(return_X_y=True)
train, held, test = np.split(np.random.default_rng(0).permutation(442), [150, 290])
model = uq.BNN(hidden=[4], head=uq.heads.Gaussian())
fit = uq.fit(model, x[train], y[train], method=uq.MAP(steps=1500), seed=0)
on_held, raw = fit.predict(x[held]), fit.predict(x[test])
print(uq.checks.coverage(raw, y[test]).message)

# %% [markdown]
# The warning was right. The net learned its noise level from rows that it had partly memorised.
# `recalibrate` learns one factor on the spread from the calibration rows.

# %%
mended = uq.recalibrate(on_held, y[held])(raw)

_, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for name, pred in {"as trained": raw, "recalibrated": mended}.items():
    uq.plots.coverage(pred, y[test], label=name, ax=left)
    uq.plots.qq(pred, y[test], label=name, ax=right)
plt.show()

# %% [markdown]
# Grey shows how far a perfect model could stray by chance, on this many rows. The raw coverage sags
# below it, and the raw errors, in units of the predicted sd, are too large. Recalibration mends
# both.
#
# ## Classes
#
# A classifier's cure is a *temperature*: use $\mathrm{softmax}(\text{logits} / T)$, with $T$ chosen
# on the calibration rows. The order of the classes stays, so the accuracy does too. These tools
# take any library's model. Here scikit-learn names an isotope from a faint spectrum.

# %%
spectra = uq.datasets.gamma_classes(2200)
classifier = LogisticRegression(C=30, max_iter=2000).fit(spectra.x[:200], spectra.y[:200])
held_classes, test_classes = (
    uq.Prediction.from_probs(classifier.predict_proba(rows), classifier.classes_)
    for rows in (spectra.x[200:1200], spectra.x[1200:])
)
held_labels, test_labels = spectra.y[200:1200], spectra.y[1200:]
cooled = uq.recalibrate(held_classes, held_labels)(test_classes)

classes = {}
_, ax = plt.subplots(figsize=(6, 4), layout="constrained")
for name, pred in {"as trained": test_classes, "with a temperature": cooled}.items():
    uq.plots.reliability(pred, test_labels, label=name, ax=ax)
    classes[name] = uq.score(pred, test_labels, metrics=["accuracy", "nll", "ece"])
plt.show()
classes = pd.DataFrame(classes).T
print(classes.round(3))

# %% [markdown]
# The expected calibration error, `ece`, is the mean gap between confidence and accuracy. It falls
# to under half.
#
# ## A guarantee
#
# Recalibration hopes that one factor is enough. **Conformal prediction** needs no such hope. Give
# each of the $n$ calibration rows a score, such as $|y - \mu(x)| / \sigma(x)$. Let $q$ be the
# $\lceil 0.9 (n + 1) \rceil$-th smallest. If a new row is exchangeable with them, its score is
# equally likely to take any of the $n + 1$ ranks. So
#
# $$P\big(|y - \mu(x)| \le q\, \sigma(x)\big) \ge 0.9,$$
#
# however bad the model. For classes, the same argument gives a *set* of labels.

# %%
lower, upper = uq.conformalize(on_held, y[held], level=0.9)(raw)
covered = np.mean((lower.values <= y[test]) & (y[test] <= upper.values))
print(f"Intervals hold {covered:.0%} of {len(test)} patients")

sets = uq.conformalize(held_classes, held_labels, level=0.9)(test_classes).values
in_set = sets[classifier.classes_ == test_labels[:, None]].mean()
print(f"Sets hold {in_set:.0%} of 1000 isotopes, with {sets.sum(1).mean():.1f} labels on average")

# %% [markdown]
# Both are near 90%. The guarantee is an average over calibration sets and new rows, so any one
# trial lands a little above or below.
#
# ## What goes wrong: calibrated is not accurate
#
# Here is a model that ignores the patient, and gives everyone the mean and sd of the training
# targets. We also fit a plain linear model.

# %%
ignorant = uq.Prediction.from_gaussians(np.full(len(test), y[train].mean()), y[train].std())
straight = uq.BNN(hidden=[], head=uq.heads.Gaussian())
linear = uq.fit(straight, x[train], y[train], method="nuts", seed=0)
preds = {"ignores x": ignorant, "net, recalibrated": mended, "linear": linear.predict(x[test])}
table = uq.compare(preds, y=y[test], by="crps")
print(table[["crps", "diff", "diff_se", "rmse", "coverage_90", "width_90"]].round(2))

# %% [markdown]
# None falls much short of 90%, so coverage finds no fault with any of them. The ignorant model gets
# there by being wide. And recalibration made the net honest about its errors without making them
# smaller: the linear model beats it. Ask for the sharpest model that is calibrated, and rank by a
# *proper* score, such as CRPS or NLL, which rewards both.
#
# ## Exercises
#
# **11.1** How few calibration rows give a finite conformal interval at a given level?


# %%
def fewest(level): ...


check("11.1", fewest=fewest)

# %% [markdown]
# **11.2** Write the conformal bound $q$ for an array of scores. Then simulate: with 20 calibration
# rows and with 500, how much does the coverage that you actually get vary?


# %%
def bound(scores, level): ...


check("11.2", bound=bound)

# %% [markdown]
# **11.3** These predictions have the right mean and a constant sd. Conformalize them at 90%, and
# find the coverage where $x > 1$. Then give bounds for the `later` rows that hold 90% both there
# and elsewhere. See `groups=`.

# %%
earlier, later = uq.datasets.changing_noise(1000), uq.datasets.changing_noise(4000, seed=1)
on_earlier, on_later = (
    uq.Prediction.from_gaussians(toy.truth().mean, 1.0) for toy in (earlier, later)
)

check("11.3", lower=..., upper=...)

# %% [markdown]
# [Worked solutions](solutions/11_calibration_and_conformal.ipynb)
