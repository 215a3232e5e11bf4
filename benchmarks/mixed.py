"""`uq.fit(uq.BNN(), x, y)` beside CatBoost and NGBoost, on eight tables of numbers and categories.

    python -m benchmarks.mixed [TABLE ...] [--validate] [--results FILE]

The first two thirds of a table's rows are for training. The loss on the rest is the log loss for
classes, and for numbers the CRPS, as twice the mean pinball loss at 0.02, 0.04, ..., 0.98.

The boosters stop early on the last 15% of the training rows, and are not otherwise tuned. "best
peer" is the least of their losses here and of those in mixed/peers.csv, which adds linear models
and fits to log(1 + y).
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import pyrouq as uq
from benchmarks.resuming import RESULTS, results
from benchmarks.uci_data import data_folder

TABLES = "ames sacramento diamonds wage doctor_visits credit churn job_length".split()  # noqa: SIM905
LEVELS = np.arange(1, 50)[:, None] / 50
PATIENCE = 50


def load(name, validate):
    """x_train, y_train, x_test, y_test. With `validate`, training rows stand in for the test's."""
    path = data_folder() / "mixed" / f"{name}.csv"
    table = pd.read_csv(path, keep_default_na=False, na_values=[""])  # "None" is a level.
    table = table[: 2 * len(table) // 3] if validate else table
    train, test = table[: 2 * len(table) // 3], table[2 * len(table) // 3 :]
    return train.iloc[:, :-1], train.iloc[:, -1], test.iloc[:, :-1], test.iloc[:, -1]


def is_numeric(values):
    return pd.api.types.is_numeric_dtype(values)


# Each model fits, and gives a function from rows to quantiles ``(level, row)``, or to the
# probabilities ``(row, class)`` of the sorted labels.


def pyrouq(x, y):
    fit = uq.fit(uq.BNN(), x, y, seed=0)

    def predict(rows):
        pred = fit.predict(rows)
        if not is_numeric(y):
            return pred.probs.values
        return np.quantile(pred.sample(4000, seed=0).values, LEVELS[:, 0], axis=0)

    return predict


def catboost(x, y):
    from catboost import CatBoostClassifier, CatBoostRegressor

    labels, n = [name for name in x if not is_numeric(x[name])], len(x) * 85 // 100
    options = {"cat_features": labels, "verbose": False, "thread_count": 1, "random_seed": 0}
    options |= {"allow_writing_files": False, "early_stopping_rounds": PATIENCE}
    if is_numeric(y):
        model = CatBoostRegressor(loss_function="RMSEWithUncertainty", **options)
    else:
        model = CatBoostClassifier(**options)

    def filled(rows):
        return rows.fillna(dict.fromkeys(labels, "missing"))

    model.fit(filled(x[:n]), y[:n], eval_set=(filled(x[n:]), y[n:]))

    def predict(rows):
        if not is_numeric(y):
            return model.predict_proba(filled(rows))
        mean, variance = model.predict(filled(rows)).T
        return stats.norm.ppf(LEVELS, mean, variance**0.5)

    return predict


def ngboost(x, y):
    from ngboost import NGBClassifier, NGBRegressor
    from ngboost.distns import LogNormal, Normal, k_categorical

    dense, n = pd.get_dummies(x, dtype=float), len(x) * 85 // 100
    options = {"n_estimators": 2000, "verbose": False, "random_state": 0}
    if is_numeric(y):
        model = NGBRegressor(Dist=LogNormal if y.min() > 0 else Normal, **options)
        target = y.to_numpy(float)
    else:
        model = NGBClassifier(Dist=k_categorical(y.nunique()), **options)
        target = pd.factorize(y, sort=True)[0]

    def encoded(rows):
        table = pd.get_dummies(rows, dtype=float).reindex(columns=dense.columns, fill_value=0.0)
        return table.fillna(dense.median()).to_numpy()

    held = {"X_val": encoded(x[n:]), "Y_val": target[n:], "early_stopping_rounds": PATIENCE}
    model.fit(encoded(x[:n]), target[:n], **held)

    def predict(rows):
        if not is_numeric(y):
            return model.predict_proba(encoded(rows), max_iter=model.best_val_loss_itr)
        return model.pred_dist(encoded(rows), max_iter=model.best_val_loss_itr).dist.ppf(LEVELS)

    return predict


MODELS = {model.__name__: model for model in (pyrouq, catboost, ngboost)}


def evaluate(name, model, validate):
    x, y, x_test, y_test = load(name, validate)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", uq.UQWarning)  # Of levels that training never saw.
        started = time.process_time()
        predict = MODELS[model](x, y)
        seconds, predicted = time.process_time() - started, predict(x_test)
    if is_numeric(y):
        error = y_test.to_numpy() - predicted
        loss = 2 * np.maximum(LEVELS * error, (LEVELS - 1) * error).mean()
    else:
        codes = pd.Index(sorted(set(y))).get_indexer(y_test)
        loss = -np.log(predicted[np.arange(len(codes)), codes]).mean()
    return {"table": name, "model": model, "loss": float(loss), "seconds": seconds}


def summary(fits, validate):
    fits = pd.DataFrame(fits)
    table = fits.pivot_table("loss", "table", "model", sort=False)
    peers = table.drop(columns="pyrouq", errors="ignore")
    if not validate:
        recorded = pd.read_csv(data_folder() / "mixed" / "peers.csv", index_col="table")
        peers = peers.join(recorded.filter(regex="boost|linear").add_suffix(" recorded"))
    table["best peer"] = peers.min(axis=1)
    if "pyrouq" in table:
        table["ratio"] = table["pyrouq"] / table["best peer"]
        table["CPU seconds"] = fits.query("model == 'pyrouq'").set_index("table")["seconds"]
        table.loc["geometric mean", "ratio"] = stats.gmean(table["ratio"])
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--validate", action="store_true", help="score on training rows held out")
    parser.add_argument("--results", type=Path, default=RESULTS / "mixed_scores.jsonl")
    options = parser.parse_args()
    tables = options.tables or TABLES
    wanted = [(name, model, options.validate) for name in tables for model in options.models]
    fits = list(results(options.results, wanted, evaluate))
    print(summary(fits, options.validate).to_string(float_format="{:.5g}".format, na_rep=""))


if __name__ == "__main__":
    main()
