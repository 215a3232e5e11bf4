import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import pyrouq as uq
from pyrouq.inference.registry import NAMED

WANTS = ("both", "aleatoric", "epistemic", "guarantee")
SNIPPETS = {
    (task, choice.snippet): f"{task}: {choice.name}"
    for task in ("regression", "classification")
    for rows, retrain, want in itertools.product((100, 3000, 10**6), (True, False), WANTS)
    for choice in uq.advise(task, rows, retrain=retrain, want=want)
    # Conformal prediction adds the same line to any first choice.
    if "conformalize" not in choice.snippet or not retrain
}


def test_advice_follows_the_needs():
    assert uq.advise("regression", 100)[0].name == "Gaussian process"
    assert "Gaussian process" not in [c.name for c in uq.advise("regression", 10**6)]
    assert all("pretrained=True" in c.snippet for c in uq.advise("regression", 100, retrain=False))
    assert uq.advise("classification", 100, want="guarantee")[0].name == "Conformal prediction"
    assert "But:" in repr(uq.advise("regression", 100))
    with pytest.raises(uq.InputError, match="task='ranking'"):
        uq.advise("ranking", 100)


def run(snippet, task):
    rng, classes = np.random.default_rng(0), task == "classification"
    x = rng.normal(size=(3, 40, 2))
    y = x[..., 0] + rng.normal(size=(3, 40))
    y = y > 0 if classes else y
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 1 + classes))
    names = {"x": x[0], "y": y[0], "x_held": x[1], "y_held": y[1], "x_new": x[2], "net": net}
    names["uq"] = uq
    exec(snippet, names)
    return uq.score(names["pred"], y[2])["nll"]


@pytest.mark.slow
@pytest.mark.parametrize(("task", "snippet"), SNIPPETS, ids=SNIPPETS.values())
def test_each_snippet_runs(task, snippet, monkeypatch):
    monkeypatch.setattr(uq, "fit", partial(uq.fit, compile=False))
    brief = {"steps": 20, "warmup": 10, "draws": 10, "thin": 1, "chains": 2, "max_tree_depth": 2}
    for name, method in NAMED.items():
        settings = {key: value for key, value in brief.items() if hasattr(method, key)}
        monkeypatch.setitem(NAMED, name, replace(method, **settings))
    assert np.isfinite(run(snippet, task))
