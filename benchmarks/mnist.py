"""A small CNN on 4,000 MNIST digits: accuracy, calibration, and doubt about Fashion-MNIST.

    PYROUQ_DATA=folder python benchmarks/mnist.py [--validate] [--scale S] [--method NAME]

The folder holds tables/mnist_5k.npz and tables/fashion_mnist_900.npz. The method and the prior's
scale were chosen with --validate.
"""

import argparse
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import pyrouq as uq
from pyrouq.errors import DiagnosisWarning


def images(name):
    with np.load(Path(os.environ["PYROUQ_DATA"]) / "tables" / name) as data:
        return (data["x"][:, None] / 255).astype(np.float32), data["y"]


def cnn():
    return nn.Sequential(
        nn.Conv2d(1, 8, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )


METHODS = {
    "ensemble": uq.Ensemble(4, steps=1000, batch_size=64, learning_rate=0.003, tune_noise=False),
    "sghmc": uq.SGHMC(chains=2, draws=40, steps=2000, batch_size=64),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="ensemble")
    parser.add_argument("--scale", type=float, default=5.0, help="of the prior on the weights")
    parser.add_argument("--validate", action="store_true", help="score on training rows held out")
    options = parser.parse_args()
    warnings.simplefilter("ignore", DiagnosisWarning)
    (x, y), (fashion, _) = images("mnist_5k.npz"), images("fashion_mnist_900.npz")
    train, test = np.split(np.random.default_rng(0).permutation(len(x)), [4000])
    if options.validate:
        train, test = np.split(train, [3200])
    torch.manual_seed(0)
    prior = uq.priors.Normal(options.scale)
    model, started = uq.BNN(cnn(), head=uq.heads.Categorical(), prior=prior), time.process_time()
    method = METHODS.get(options.method, options.method)
    fit = uq.fit(model, x[train], y[train], method=method, seed=0)
    print(f"{fit}; {time.process_time() - started:.0f} CPU seconds")
    digits, clothes = fit.predict(x[test], draws=80), fit.predict(fashion, draws=80)
    scores = uq.score(digits, y[test], metrics=["accuracy", "ece"])
    is_clothing = np.r_[np.zeros(len(test)), np.ones(len(fashion))]
    auroc = {
        kind: roc_auc_score(is_clothing, np.r_[digits.decompose()[kind], clothes.decompose()[kind]])
        for kind in ("epistemic_entropy", "total_entropy")
    }
    print(
        f"accuracy {scores['accuracy']:.3f} (at least 0.96), ECE {scores['ece']:.3f} (under 0.03)"
    )
    for kind, value in auroc.items():
        print(f"AUROC of {kind} against Fashion-MNIST {value:.3f} (above 0.9)")
    return int(scores["accuracy"] < 0.96 or scores["ece"] >= 0.03 or min(auroc.values()) <= 0.9)


if __name__ == "__main__":
    sys.exit(main())
