"""The UCI regression tables and their standard splits, from the folder in PYROUQ_DATA."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd

FILES = {"wine": "wine-quality-red"}


def data_folder():
    if not os.environ.get("PYROUQ_DATA"):
        sys.exit("Set PYROUQ_DATA to the folder that has uci/ and posteriordb/.")
    return Path(os.environ["PYROUQ_DATA"])


def load_split(name, split, validate=False):
    """x_train, y_train, x_test, y_test.

    With `validate`, the test rows are set aside unseen, and a tenth of the training rows take
    their place. Defaults are chosen that way.
    """
    stem = data_folder() / "uci" / FILES.get(name, name)
    table = pd.read_csv(f"{stem}.csv")
    held = json.loads(Path(f"{stem}.splits.json").read_text())["test"][split]
    if validate:
        table = table.drop(index=held)
        held = np.random.default_rng(split).permutation(table.index)[: len(table) // 10]
    train, test = table.drop(index=held), table.loc[held]
    return train.iloc[:, :-1], train.iloc[:, -1], test.iloc[:, :-1], test.iloc[:, -1]
