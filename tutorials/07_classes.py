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
# # 7. Classes: entropy and mutual information
#
# After this lesson you can:
#
# - split a classifier's uncertainty into its two parts;
# - use it to find likely errors, and inputs of a kind never seen;
# - measure how well that works.
#
# The four Gaussians follow Daniel (2022). Detecting errors and unfamiliar inputs is scored as in
# Hendrycks and Gimpel (2017).
#
# ## The idea
#
# The entropy of class probabilities $p$ is $H(p) = -\sum_c p_c \log p_c$. Each posterior draw $w$
# gives its own $p_w$. We can average first and then take the entropy, or the other way round:
#
# $$\underbrace{H(\mathrm{E}_w[p_w])}_{\text{total}}
# = \underbrace{\mathrm{E}_w[H(p_w)]}_{\text{aleatoric}}
# {} + \underbrace{I(y; w)}_{\text{epistemic}}.$$
#
# The gap is the *mutual information*: how much seeing the label would teach us about the weights.
# Take two draws and two rows. On the first row both draws say "a toss-up". On the second each is
# sure, and they contradict each other.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pyro.distributions as dist
from course import check
from sklearn.datasets import load_digits

import pyrouq as uq

probs = np.array([[[0.5, 0.5], [0.99, 0.01]], [[0.5, 0.5], [0.01, 0.99]]])  # (draw, row, class)
example = uq.Prediction.from_probs(probs).decompose().to_dataframe()
print(example.set_axis(["agree on a toss-up", "sure, and disagree"]).round(2))

# %% [markdown]
# The average is fifty-fifty in both rows. Only the split tells them apart.
#
# ## Four Gaussians
#
# Classes a and b lie apart, while c and d overlap. We know their densities, so Bayes' theorem gives
# the true entropy everywhere. The sampler is the MCLMC of lesson 1.

# %%
toy = uq.datasets.four_gaussians(300)
quick = uq.MCLMC(chains=4, draws=100, warmup=2000, thin=30)
fit = uq.fit(uq.BNN(hidden=[16]), toy.x, toy.y, method=quick, seed=0)


def bayes(x):
    return uq.Prediction.from_probs(toy.truth(x).probs, list("abcd"))


_, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
panels = [(bayes, "total"), (fit, "aleatoric"), (fit, "epistemic")]
for ax, (source, part) in zip(axes, panels, strict=True):
    uq.plots.uncertainty_map(source, toy.x[:120], toy.y[:120], part=part, margin=0.6, ax=ax)
axes[0].set_title("True entropy")
plt.show()

fresh = uq.datasets.four_gaussians(500, seed=1)
aleatoric = fit.predict(fresh.x).decompose().aleatoric_entropy
agreement = np.corrcoef(aleatoric, fresh.truth().entropy)[0, 1]
print(f"Correlation of aleatoric and true entropy on new rows: {agreement:.2f}")

# %% [markdown]
# Near the data the aleatoric part follows the truth, and is high between c and d. The epistemic
# part is low there, since many rows show that it is a toss-up. It is highest in wedges away from
# the data, where the draws continue the boundaries in different directions.
#
# ## Digits
#
# Now real data: the 8 × 8 handwritten digits of Alpaydin and Kaynak, which come with scikit-learn.
# We train on 300 images of 0 to 6. The model is never told that 7, 8 and 9 exist.

# %%
images, labels = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(labels))
images, labels = images[order] / 16, labels[order]
x, y, unseen = images[labels < 7], labels[labels < 7], images[labels >= 7]

model = uq.BNN(
    hidden=[16], head=uq.heads.Categorical(), prior=dist.Normal(0.0, 1.0), standardize=False
)
reader = uq.fit(model, x[:300], y[:300], method=quick, seed=0)
known, unknown = reader.predict(x[300:]), reader.predict(unseen)
accuracy = uq.score(known, y[300:])["accuracy"]
print(f"Accuracy on {len(known)} new images: {accuracy:.1%}")

rank = known.entropy().values.argsort()
_, axes = plt.subplots(2, 10, figsize=(10, 2.6), layout="constrained")
for row, name, chosen in zip(axes, ("surest", "least sure"), (rank[:10], rank[-10:]), strict=True):
    for ax, i in zip(row, chosen, strict=True):
        ax.imshow(x[300 + i].reshape(8, 8), cmap="Greys")
        ax.set(xticks=[], yticks=[], title=f"{y[300 + i]} as {known.label.values[i]}")
    row[0].set_ylabel(name)
plt.show()

# %% [markdown]
# Titles give the true digit, then the model's reading. Can uncertainty point out the wrong ones?
# The **AUROC** is the chance that a wrong image gets more doubt than a right one: 0.5 is guessing,
# and 1 is perfect. The same score serves for *out-of-distribution* (OOD) images, here 7, 8 and 9.

# %%
parts = ("total", "aleatoric", "epistemic")
errors = {part: uq.checks.error_detection(known, y[300:], by=part) for part in parts}
novel = {part: uq.checks.ood_detection(known, unknown, by=part) for part in parts}

_, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for part in parts:
    uq.plots.error_detection(errors[part], label=part, ax=left)
    uq.plots.ood_detection(novel[part], label=part, ax=right)
plt.show()

# %% [markdown]
# Both jobs are done far better than by chance. Note too how close the three curves are. On real
# data the parts tend to rise together, and are less distinct than on the toy problem.
#
# ## What goes wrong
#
# Epistemic uncertainty is disagreement about the label. It is not distance from the data. Walk
# straight out from the middle of class a, away from all the others.

# %%
far = fit.predict([[-3.0, 2.5], [-30.0, 25.0], [-300.0, 250.0]])
print(far.decompose().to_dataframe().assign(p_of_a=far.probs.values[:, 0]).round(2).to_string())

# %% [markdown]
# Hundreds of sds from any row, the model still backs class a. It was only ever asked which of four
# classes is likeliest, and never whether the input makes sense. High uncertainty is a reason for
# care, but low uncertainty is no proof that an input is familiar.
#
# ## Exercises
#
# **7.1** Write the mutual information, in nats, for one row's probabilities in the shape (draw,
# class). Then show on paper that it is never negative. When is it zero?


# %%
def information(probs): ...


check("7.1", information=information)

# %% [markdown]
# **7.2** A person can check a tenth of the known digits. Choose which to hand over, and give True
# for each image that the model keeps. What is the error rate on those?

# %%
check("7.2", pred=known, kept=...)

# %% [markdown]
# **7.3** Fit the digits with `uq.MAP`. Give its largest epistemic entropy on 7, 8 and 9, and the
# AUROC with which its total entropy detects them.

# %%
check("7.3", epistemic=..., auroc=...)

# %% [markdown]
# [Worked solutions](solutions/07_classes.ipynb)
