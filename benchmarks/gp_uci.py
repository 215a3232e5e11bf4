"""A two-layer stacked GP on the UCI splits, beside GPyTorch's deep GP of the same size.

Both have as many hidden outputs as inputs, the same inducing points from k-means, one squared
exponential kernel a layer, an identity skip, whitened full-rank guides and float64. GPyTorch takes
as many steps of Adam as ours did, with the same peak rate, rows and single draw a step. Times are
CPU times on one thread. Ours is the whole of `uq.fit` over its steps, once its code is compiled.

    python benchmarks/gp_uci.py [--sets energy] [--splits 0 1] [--peer-splits 0] [--steps N]
"""

import argparse
import math
import time

import gpytorch
import numpy as np
import torch
from gpytorch.models.deep_gps import DeepGP, DeepGPLayer
from uci_data import load_split

import pyrouq as uq

DRAWS = 200


class PeerLayer(DeepGPLayer):
    def __init__(self, points, outputs):
        size, inputs = points.shape
        guide = gpytorch.variational.CholeskyVariationalDistribution(
            size, batch_shape=torch.Size([outputs] if outputs else [])
        )
        strategy = gpytorch.variational.VariationalStrategy(self, points.clone(), guide)
        super().__init__(strategy, inputs, outputs)
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=inputs))
        self.kernel.base_kernel.lengthscale = math.sqrt(inputs / 2)
        self.kernel.outputscale = 0.3 if outputs else 1.0
        # Left alone, the guide would start as the prior, which hides the inputs in noise.
        strategy.variational_params_initialized.fill_(1)
        guide.chol_variational_covar.data *= 0.1

    def forward(self, x):
        if self.output_dims is None:
            mean = x.new_zeros(x.shape[:-1])
        else:
            mean = (x * torch.eye(self.output_dims)[:, None]).sum(-1)
        return gpytorch.distributions.MultivariateNormal(mean, self.kernel(x))


class Peer(DeepGP):
    def __init__(self, hidden, last):
        super().__init__()
        self.hidden, self.last = PeerLayer(hidden, hidden.shape[1]), PeerLayer(last, None)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()
        self.likelihood.noise = 0.04

    def forward(self, x):
        return self.last(self.hidden(x))


def ours(data, steps, seed):
    """The fit, its test NLL and coverage, and its CPU seconds."""
    x, y, x_test, y_test = data
    started = time.process_time()
    fit = uq.fit(uq.StackedGP(), x, y, method=uq.SVI(steps=steps, draws=DRAWS), seed=seed)
    seconds = time.process_time() - started
    scores = uq.score(fit.predict(x_test), y_test, metrics=["nll", "coverage_90"])
    return fit, scores["nll"], scores["coverage_90"], seconds


def peer(bound, data, steps, seed):
    """The test NLL, and the CPU seconds of the training loop alone."""
    torch.manual_seed(seed)
    settings, x, y = bound.kind.svi_settings, bound.batch.x, bound.batch.y
    model = Peer(*(layer.support.locations for layer in bound.stack)).double()
    elbo = gpytorch.mlls.DeepApproximateMLL(
        gpytorch.mlls.VariationalELBO(model.likelihood, model, len(y))
    )
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    started = time.process_time()
    with gpytorch.settings.num_likelihood_samples(1), gpytorch.settings.debug(False):
        for step in range(steps):
            share = min(1, (step + 1) / 100, (3 * (1 - step / steps)) ** 2)
            optimizer.param_groups[0]["lr"] = settings["learning_rate"] * share
            rows = torch.randperm(len(y))[: settings["batch_size"]]
            optimizer.zero_grad()
            (-elbo(model(x[rows]), y[rows])).backward()
            optimizer.step()
    seconds = time.process_time() - started
    test, terms = bound.encode(*data[2:]), []
    with torch.no_grad(), gpytorch.settings.num_likelihood_samples(DRAWS):
        for rows in torch.arange(test.n_rows).split(20):
            each = model.eval().likelihood.log_marginal(test.y[rows], model(test.x[rows]))
            terms.append(each.logsumexp(0) - math.log(DRAWS))
    return math.log(bound.target.scale[0]) - float(torch.cat(terms).mean()), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sets", nargs="+", default=["energy", "concrete", "kin8nm"])
    parser.add_argument("--splits", nargs="+", type=int, default=range(5))
    parser.add_argument("--peer-splits", nargs="*", type=int, default=range(5))
    parser.add_argument("--steps", type=int, help="by default, until the ELBO levels off")
    parser.add_argument("--validate", action="store_true", help="score on held-out training rows")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.sets:
        # Compiles, or loads from the cache, outside the timed fits.
        first = load_split(name, 0, args.validate)
        uq.fit(uq.StackedGP(), *first[:2], method=uq.SVI(steps=24), seed=0, compile=True)
        results = []
        for split in args.splits:
            data = load_split(name, split, args.validate)
            fit, nll, coverage, seconds = ours(data, args.steps, split)
            steps = fit.info["steps"]
            line = f"{name} {split}: NLL {nll:.3f}, coverage {coverage:.3f}, {steps} steps"
            line += f" of {1e3 * seconds / steps:.1f} ms"
            if split in args.peer_splits:
                theirs, slower = peer(fit.bound, data, steps, split)
                line += f"; GPyTorch {theirs:.3f}, {1e3 * slower / steps:.1f} ms"
                line += f"; time ratio {seconds / slower:.2f}"
            print(line, flush=True)
            results.append((nll, coverage))
        (nll, coverage), error = np.mean(results, 0), np.std(results, 0)[0]
        error /= max(len(results) - 1, 1) ** 0.5
        print(f"{name}: NLL {nll:.3f} ± {error:.3f}, 90% coverage {coverage:.2f}", flush=True)


if __name__ == "__main__":
    main()
