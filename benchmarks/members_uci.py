"""MC dropout and deep ensembles on the UCI splits, beside the published figures.

    python benchmarks/members_uci.py [SPLITS]

Both use the papers' net, one layer of 50 ReLUs. Whatever is tuned is tuned on training rows.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from uci_data import data_folder, load_split

import pyrouq as uq

NET = {"hidden": (50,), "activation": "relu"}
RUNS = {
    "Deep ensemble (Lakshminarayanan 2017)": (uq.BNN(**NET), uq.Ensemble(5)),
    "MC dropout, tuned (grid search, 2018)": (
        uq.BNN(**NET, head=uq.heads.Gaussian()),
        uq.Dropout((0.005, 0.02, 0.06), steps=6000),
    ),
}


def main(splits):
    warnings.simplefilter("ignore", uq.UQWarning)
    published = pd.read_csv(data_folder() / "uci" / "published.csv").query("metric == 'nll'")
    published = published.set_index(["dataset", "method"])["mean"]
    for name in ("yacht", "energy", "concrete"):
        for label, (model, method) in RUNS.items():
            nll = []
            for split in range(splits):
                x, y, x_test, y_test = load_split(name, split)
                pred = uq.fit(model, x, y, method=method, seed=split).predict(x_test)
                nll.append(uq.score(pred, y_test, metrics=["nll"])["nll"])
            mean, error = np.mean(nll), np.std(nll, ddof=1) / splits**0.5
            theirs = published[name, label]
            verdict = "no worse" if mean - 2 * error <= theirs else "WORSE"
            print(
                f"{name}, {label}: {mean:.2f} ± {error:.2f} against {theirs}, {verdict}", flush=True
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
