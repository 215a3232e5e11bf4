"""The script that each torchrun rank runs. It leaves its results in the folder that it is given."""

import os
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pyrouq as uq
from tests.scale.cases import linear_model, table

X, Y = table(200)


def main(folder, rank):
    # The shards differ in size and have no target values in common.
    own = np.split(np.argsort(Y), [60])[rank]
    results, options = {}, {"distributed": True, "checkpoint": f"{folder}/checkpoint.npz"}
    for name in ("shards", "resumed"):
        fit = uq.fit(
            linear_model(), X[own], Y[own], method=uq.SVI(steps=1500), seed=rank, **options
        )
        results[name] = fit.posterior["w"].to_numpy()

    options = {"distributed": True, "method": uq.MAP(steps=600), "seed": 0}
    line = uq.BNN(hidden=(), head=uq.heads.Gaussian())
    fit = uq.fit(line, 50 + X[own], 1000 + 10 * Y[own], **options)
    results["scale"] = np.ravel([fit.bound.target.loc, fit.bound.target.scale])
    results["line"] = fit.predict(50 + X).mean.to_numpy()

    rows = TensorDataset(torch.tensor(X), torch.tensor(Y))
    loader = DataLoader(rows, batch_size=50, sampler=DistributedSampler(rows))
    results["loader"] = uq.fit(linear_model(), loader, **options).posterior["w"].to_numpy()

    try:
        uq.fit(linear_model(), X, Y, **options)
    except uq.InputError as error:
        results["twice"] = str(error)
    np.savez(f"{folder}/{rank}.npz", **results)


if __name__ == "__main__":
    main(sys.argv[1], int(os.environ["RANK"]))
