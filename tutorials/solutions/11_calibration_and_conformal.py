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
# # Solutions to lesson 11. Calibration and conformal prediction
#
# The exercises are at the end of [the lesson](../11_calibration_and_conformal.ipynb). This notebook
# runs by itself.
#
# ## 1. The fewest rows
#
# We need $\lceil 0.9 (n + 1) \rceil \le n$, so $n \ge 9$. For 99%, $n \ge 99$. With fewer, only the
# whole line carries the guarantee.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from course import check
from scipy import stats

import pyrouq as uq


def fewest(level):
    return np.ceil(round(level / (1 - level), 9))


check("11.1", fewest=fewest)

# %% [markdown]
# ## 2. The luck of the calibration set
#
# Let $y$ be standard normal. Then we know the true coverage of any interval, and need no test rows.


# %%
def bound(scores, level):
    return np.sort(scores)[int(np.ceil(level * (len(scores) + 1))) - 1]


check("11.2", bound=bound)

rng = np.random.default_rng(0)
achieved = {}
_, ax = plt.subplots(figsize=(6, 3), layout="constrained")
for n in (20, 500):
    ends = [bound(abs(rng.normal(size=n)), 0.9) for _ in range(1000)]
    achieved[n] = 2 * stats.norm.cdf(ends) - 1
    ax.hist(achieved[n], np.linspace(0.6, 1, 41), alpha=0.6, label=f"{n} rows")
    print(f"{n} rows: mean {achieved[n].mean():.3f}, sd {achieved[n].std():.3f}")
ax.set(xlabel="true coverage", ylabel="calibration sets")
ax.legend()
plt.show()

# %% [markdown]
# Both average 90%. With 20 rows, the one interval that you have may well cover under 80%. The sd is
# about $\sqrt{0.9 \times 0.1 / n}$.
#
# ## 3. On average is not everywhere

# %%
held, test = uq.datasets.changing_noise(1000), uq.datasets.changing_noise(4000, seed=1)
on_held, on_test = (uq.Prediction.from_gaussians(toy.truth().mean, 1.0) for toy in (held, test))
noisy_held, noisy = held.x[:, 0] > 1, test.x[:, 0] > 1

bounds = {
    "one bound": uq.conformalize(on_held, held.y, level=0.9)(on_test),
    "by group": uq.conformalize(on_held, held.y, level=0.9, groups=noisy_held)(
        on_test, groups=noisy
    ),
}
table = {}
for name, (lower, upper) in bounds.items():
    inside = (lower.values <= test.y) & (test.y <= upper.values)
    table[name] = {"all": inside.mean(), "x > 1": inside[noisy].mean()}
table = pd.DataFrame(table).T
print(table.round(2))
check("11.3", lower=lower, upper=upper)

# %% [markdown]
# One bound keeps its promise overall, and falls far short on the noisy side. If future rows came
# only from there, they would not be exchangeable with the calibration rows, and the guarantee would
# be gone. Calibrating each group apart restores it for the groups that you name.
