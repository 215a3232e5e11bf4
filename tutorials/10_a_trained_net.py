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
# # 10. A net that is already trained
#
# After this lesson you can:
#
# - add uncertainty to a PyTorch classifier, without training it again;
# - set that against an ensemble, which does need training;
# - get a second opinion on one prediction, from its neighbours or from changed copies.
#
# Del Corso et al. (2025) sort methods by how far they intrude on a model, and this lesson takes the
# gentler ones. They are from Gal and Ghahramani (2016), Daxberger et al. (2021), Lakshminarayanan
# et al. (2017), Jiang et al. (2018) and Wang et al. (2019).
#
# ## The net
#
# This is ordinary PyTorch, on the digits of lesson 7. As there, 7, 8 and 9 are kept out of
# training, to serve as unfamiliar inputs.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from course import check
from sklearn.datasets import load_digits
from torch import nn

import pyrouq as uq

digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
images = torch.tensor(digits.images[order, None] / 16).float()  # (row, channel, height, width)
labels = torch.tensor(digits.target[order])
x, y, unseen = images[labels < 7], labels[labels < 7], images[labels >= 7]
x_train, x_held, x_test = x[:150], x[150:300], x[300:]
y_train, y_held, y_test = y[:150], y[150:300], y[300:]


def train(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(
        nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 7)
    )
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x_train), y_train).backward()
        optimizer.step()
    return net.eval()


def mixture(nets):
    """A function from images to the equal mixture of these nets' predictions."""
    return lambda x: uq.Prediction.from_probs(
        torch.stack([net(x).detach().double().softmax(-1) for net in nets])
    )


net = train(seed=0)

# %% [markdown]
# ## Three ways to get several nets
#
# Epistemic uncertainty is disagreement, so we need nets that can disagree.
#
# - **Monte Carlo dropout** leaves dropout on at prediction. Each random mask is one net. It costs
#   no training, and its spread depends on the dropout rate more than on the data. It takes rows
#   that the net has not seen, on which it can choose among rates.
# - **Last-layer Laplace** keeps the features, and puts a Gaussian on the last weights. Its
#   precision is the curvature of the training loss plus the prior's, $H + \lambda I$: directions
#   that the data pinned down get little spread. Our net fits its rows perfectly, so $H$ is almost
#   zero and the prior decides. We choose its sd on held-out rows.
# - A **deep ensemble** trains again from other random starts. Its members can differ in every
#   layer. We use our own loop; `uq.Ensemble()` does it for a `uq.BNN`.

# %%
whole = uq.BNN(net, head=uq.heads.Categorical(), pretrained=True)
dropout = uq.fit(whole, x_held, y_held, method=uq.Dropout(draws=200), seed=0)


def laplace_with(sd):
    model = uq.BNN(
        net,
        head=uq.heads.Categorical(),
        prior=dist.Normal(0.0, sd),
        pretrained=True,
        stochastic="last",
    )
    return uq.fit(model, x_train, y_train, method=uq.Laplace(tune=False, draws=200), seed=0)


laplace = min(
    map(laplace_with, (0.05, 0.1, 0.2, 0.4)),
    key=lambda fit: uq.score(fit.predict(x_held), y_held)["nll"],
)
predictors = {
    "the net alone": mixture([net]),
    "dropout": dropout.predict,
    "Laplace": laplace.predict,
    "ensemble of 5": mixture([net, *map(train, range(1, 5))]),
}

table = {}
_, axes = plt.subplots(1, 4, figsize=(12, 2.8), sharex=True, sharey=True, layout="constrained")
for ax, (name, predict) in zip(axes, predictors.items(), strict=True):
    known, unknown = predict(x_test), predict(unseen)
    table[name] = {
        **uq.score(known, y_test, metrics=["accuracy", "nll"]),
        "OOD AUROC": uq.checks.ood_detection(known, unknown, by="total").details["auroc"],
        "unseen, yet 99% sure": float((uq.posthoc.internal_score(unknown) > 0.99).mean()),
    }
    for label, pred in {"0 to 6": known, "7, 8, 9": unknown}.items():
        ax.hist(pred.entropy(), np.linspace(0, 2, 21), density=True, alpha=0.6, label=label)
    ax.set(title=name, xlabel="total entropy", yscale="log")
axes[0].legend()
plt.show()
table = pd.DataFrame(table).T
print(table.round(3).to_string())

# %% [markdown]
# Accuracy hardly moves, and nor does the AUROC, which sees only the order of the images. What
# changes is the confidence: the net alone is 99% sure of many digits that it has no class for.
# Dropout and Laplace remove most of that. The ensemble removes little, since its members often make
# the same mistake. None removes the overlap of the two histograms.
#
# ## The Trust Score
#
# This one ignores the net's probabilities, and asks the training rows:
#
# $$\text{trust} = \frac{\text{distance to the nearest other class}}
# {\text{distance to the predicted class}}.$$
#
# Under 1, the image is nearer to some other class than to the one that the net chose.

# %%
plain = mixture([net])(x_test)
wrong = plain.label.values != y_test.numpy()
trust = uq.posthoc.trust_score(x_train, y_train, features=lambda x: x.reshape(len(x), -1))(
    plain, x_test
).values

_, ax = plt.subplots(figsize=(6, 3), layout="constrained")
for label, rows in {"right": ~wrong, "wrong": wrong}.items():
    ax.hist(trust[rows], np.linspace(0.4, 3.5, 32), density=True, alpha=0.6, label=label)
ax.axvline(1, color="k", lw=1)
ax.set(xlabel="Trust Score", ylabel="density")
ax.legend()
plt.show()
low = trust < 1
print(f"Trust under 1: {low[wrong].mean():.0%} of errors, {low[~wrong].mean():.0%} of the rest")

# %% [markdown]
# ## Test-time augmentation
#
# A digit turned by a few degrees is the same digit. If the net's answer changes, it was fragile.
# `augment` predicts on randomly changed copies, and mixes the results.

# %%
turned = uq.posthoc.augment(mixture([net]), x_test, uq.posthoc.transforms.rotation(10), n=16)
doubts = {
    "the net's entropy": plain.entropy(),
    "Trust Score": -trust,
    "augmented entropy": turned.entropy(),
}
auroc = {
    name: uq.checks.error_detection(plain, y_test, by=doubt).details["auroc"]
    for name, doubt in doubts.items()
}
print(pd.Series(auroc, name="AUROC for the net's errors").round(2))

# %% [markdown]
# All three find the net's errors well. They are rankings, though: a Trust Score of 2 is not a
# probability.
#
# ## What goes wrong
#
# A ReLU net's logits grow in proportion to its input. Suppose that someone forgets to divide the
# pixels by 16, and sends digits of an unknown kind.

# %%
sure = {
    name: float(uq.posthoc.internal_score(predict(16 * unseen)).median())
    for name, predict in predictors.items()
}
usual = {
    name: float(uq.posthoc.internal_score(predict(unseen)).median())
    for name, predict in predictors.items()
}
print(pd.DataFrame({"usual scale": usual, "16 times too bright": sure}).round(2))

# %% [markdown]
# These are median confidences, in answers that are all wrong. On inputs further than ever from the
# data, no method becomes less sure. None of them replaces a check on the range of the inputs.
#
# ## Exercises
#
# **10.1** A logit is $w^\top \phi$, where $\phi$ is an image's features, and the last layer's $w$
# is Gaussian with covariance $\Sigma$. Write the logit's variance. Why does a last-layer method
# report no extra doubt for an odd image whose features look ordinary?


# %%
def logit_variance(features, covariance): ...


check("10.1", variance=logit_variance)

# %% [markdown]
# **10.2** Give the mean epistemic entropy on the test images with `uq.Dropout` rates of 0.02, 0.2
# and 0.6. What does that say about its scale?

# %%
check("10.2", entropies=[..., ..., ...])

# %% [markdown]
# **10.3** Give the accuracy after augmenting with rotations of up to 5, 30 and 180 degrees. When
# does it stop helping, and why?

# %%
check("10.3", accuracies=[..., ..., ...])

# %% [markdown]
# [Worked solutions](solutions/10_a_trained_net.ipynb)
