"""What the approximations cost.

python benchmarks/method_costs.py laplace   # beside laplace-torch, on the same net
python benchmarks/method_costs.py members   # ten members beside one
python benchmarks/method_costs.py flow      # peak memory of a flow on 5,000 weights
"""

import resource
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from uci_data import load_split

import pyrouq as uq


def timed(fn, clock=time.perf_counter):
    """The seconds of a second call, and its result."""
    fn()
    started = clock()
    result = fn()
    return clock() - started, result


def laplace():
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.inference.peer import laplace_torch

    x, y, new, _ = (torch.tensor(part.values).float() for part in load_split("kin8nm", 0))
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for rows in torch.randint(len(x), (300, 128)):
        optimizer.zero_grad()
        (net(x[rows])[:, 0] - y[rows]).square().mean().backward()
        optimizer.step()
    settings = {"head": uq.heads.Gaussian(0.3), "prior": dist.Normal(0.0, 0.25), "pretrained": True}

    def ours(form, last):
        model = uq.BNN(net, stochastic="last" if last else None, **settings)
        fit = uq.fit(model, x, y, method=uq.Laplace(form, tune=False), seed=0)
        variance = fit.predict(new).decompose().epistemic_var.values
        return variance, fit.info["log_marginal_likelihood"]

    def theirs(form, last):
        which = "last_layer" if last else "all", form[:4]
        peer = laplace_torch().Laplace(
            net, "regression", *which, sigma_noise=0.3, prior_precision=16
        )
        peer.fit(DataLoader(TensorDataset(x, y[:, None]), 256))
        return peer(new)[1].detach().flatten().numpy(), peer.log_marginal_likelihood().item()

    for case in [("full", False), ("diagonal", False), ("full", True)]:
        (a, found), (b, wanted) = (timed(lambda fn=fn, c=case: fn(*c)) for fn in (ours, theirs))
        gaps = [np.abs(np.divide(f, w) - 1).max() for f, w in zip(found, wanted, strict=True)]
        print(
            f"{case}: {a:.3f} s against {b:.3f} s; variance {gaps[0]:.0e}, evidence {gaps[1]:.0e}"
        )


def members():
    x, y, *_ = load_split("concrete", 0)
    model = uq.BNN(hidden=(50,), activation="relu")
    for label, settings in [
        ("the paper's 40 passes in batches of 100", {"steps": 400, "batch_size": 100}),
        ("1,500 full batches", {"steps": 1500}),
    ]:
        methods = [uq.Ensemble(count, tune_noise=False, **settings) for count in (1, 10)]
        fits = [partial(uq.fit, model, x, y, method=method, seed=0) for method in methods]
        for kind, clock in (("wall", time.perf_counter), ("CPU", time.process_time)):
            one, ten = (min(timed(fit, clock)[0] for _ in range(3)) for fit in fits)
            each = (ten - one) / 9
            print(
                f"{label}, {kind} time: one {one:.2f} s, ten {ten:.2f} s, {ten / one:.1f} times "
                f"({one - each:.2f} s fixed, and {each:.3f} s for each member)"
            )


def flow():
    x, y, *_ = load_split("concrete", 0)
    fit = uq.fit(uq.BNN(hidden=(66, 66)), x, y, method=uq.SVI("flow", 400, temperature=1), seed=0)
    weights = sum(value[0, 0].numel() for value in fit.draws.samples.values())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{weights:,} weights: {peak:.2f} GB for the whole process ({fit.info['backend']})")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:]:
        {"laplace": laplace, "members": members, "flow": flow}[name]()
