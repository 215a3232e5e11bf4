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
# # Solutions to lesson 10. A net that is already trained
#
# The exercises are at the end of [the lesson](../10_a_trained_net.ipynb). This notebook runs by
# itself.
#
# ## 1. The last layer sees only features
#
# The variance is $\phi^\top \Sigma \phi$, so the image enters only through $\phi$. Two inputs with
# the same features get the same prediction from every draw. Whatever the earlier layers discard, no
# posterior on the last can recover.

# %%
import numpy as np
import pandas as pd
import torch
from course import check
from sklearn.datasets import load_digits
from torch import nn

import pyrouq as uq

check("10.1", variance=lambda features, covariance: features @ covariance @ features)

# %% [markdown]
# ## 2. The dropout rate

# %%
digits = load_digits()
order = np.random.default_rng(0).permutation(len(digits.target))
images = torch.tensor(digits.images[order, None] / 16).float()
labels = torch.tensor(digits.target[order])
x, y = images[labels < 7], labels[labels < 7]

torch.manual_seed(0)
net = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 7))
optimizer = torch.optim.Adam(net.parameters(), 0.02)
for _ in range(300):
    optimizer.zero_grad()
    nn.functional.cross_entropy(net(x[:150]), y[:150]).backward()
    optimizer.step()

model = uq.BNN(net.eval(), head=uq.heads.Categorical(), pretrained=True)
doubt = {}
for rate in (0.02, 0.2, 0.6):
    fit = uq.fit(model, x[150:300], y[150:300], method=uq.Dropout(rate, draws=200), seed=0)
    doubt[rate] = float(fit.predict(x[300:]).decompose().epistemic_entropy.mean())
print(pd.Series(doubt, name="epistemic entropy").round(3))
check("10.2", entropies=list(doubt.values()))

# %% [markdown]
# It grows more than tenfold, with the same net and the same data. Its scale is a setting. Choose
# the rate on held-out rows, by passing several, or read only ranks, with `uq.posthoc.percentile`.
#
# ## 3. Too much augmentation


# %%
def predict(x):
    return uq.Prediction.from_probs(net(x).detach().double().softmax(-1))


scores = {0: uq.score(predict(x[300:]), y[300:])}
for degrees in (5, 30, 180):
    pred = uq.posthoc.augment(predict, x[300:], uq.posthoc.transforms.rotation(degrees), n=16)
    scores[degrees] = uq.score(pred, y[300:])
scores = pd.DataFrame(scores).T[["accuracy", "nll"]]
print(scores.round(3))
check("10.3", accuracies=scores.accuracy[[5, 30, 180]])

# %% [markdown]
# A slight turn does no harm. Large turns make images unlike any that the net was trained on, and
# both scores collapse. The spread then measures the damage that we did. Use only changes that could
# occur in the real data.
