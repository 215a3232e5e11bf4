"""How often each check fails a correct model, and how often it catches a planted fault.

    python benchmarks/check_power.py [--seeds 20] [--only NAME ...]

Most posteriors here are closed forms, so that "correct" is exact and each fault is the only one.
"""

import argparse
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import special

import pyrouq as uq
from pyrouq import checks
from pyrouq.inference.method import Method
from pyrouq.protocols import Posterior

ROWS = 300
gaussians, probs = uq.Prediction.from_gaussians, uq.Prediction.from_probs


def linear(x, y=None):
    var = pyro.sample("var", dist.InverseGamma(3.0, 2.0))
    w = pyro.sample("w", dist.Normal(0.0, 5 * var.sqrt()).expand([x.shape[1]]).to_event(1))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(x @ w, var.sqrt()), obs=y)


@dataclass(frozen=True)
class ClosedForm(Method):
    """The exact posterior of `linear`, or that with one fault."""

    fault: str | None = None
    draws: int = 400
    name = "closed form"

    def run(self, density, run):
        x, y = density.model.guide_arguments(density.model.batch)
        x, y = (x[:0], y[:0]) if self.fault == "prior" else (x, y)
        precision = x.T @ x + torch.eye(x.shape[1]) / 25
        mean = torch.linalg.solve(precision, x.T @ y)
        rate = 2 + (y @ y - mean @ precision @ mean) / 2
        var = dist.InverseGamma(3 + len(y) / 2, rate).sample((1, self.draws))
        if self.fault == "mean-field":
            precision = precision.diag().diag()
        if self.fault == "fixed spread":
            precision = 100 * torch.eye(len(mean))
        noise = dist.MultivariateNormal(0 * mean, precision_matrix=precision).sample(var.shape)
        return Posterior("approximation", {"var": var, "w": mean + var.sqrt()[..., None] * noise})


def linear_data(rng, rows, correlation=0.0, slope=1.0):
    x = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], rows)
    return x, x @ [slope, -slope / 2] + rng.normal(size=rows)


def fit(x, y, method=None, seed=0):
    return uq.fit(linear, x, y, method=method or ClosedForm(), seed=seed, progress=False)


def regression(rng):
    x = rng.uniform(-2, 2, ROWS)
    mean, sd = np.sin(2 * x), 0.1 + 0.15 * (x + 2)
    return x, mean, sd, mean + sd * rng.normal(size=ROWS)


def classification(rng):
    logits = 1.5 * rng.normal(size=(ROWS, 3))
    return logits, rng.multinomial(1, special.softmax(logits, 1)).argmax(1)


def halved(check):
    def trial(rng, faulty):
        _, mean, sd, y = regression(rng)
        return check(gaussians(mean, sd / 2 if faulty else sd), y)

    return trial


def constant_noise(rng, faulty):
    x, mean, sd, y = regression(rng)
    return checks.by_group(gaussians(mean, np.sqrt(np.mean(sd**2)) if faulty else sd), y, x)


def doubled_logits(rng, faulty):
    logits, y = classification(rng)
    return checks.reliability(probs(special.softmax(logits * (1 + faulty), 1)), y)


def marginal(rng, faulty):
    _, mean, sd, y = regression(rng)
    pred = gaussians(0 * y, np.sqrt(np.mean(mean**2 + sd**2))) if faulty else gaussians(mean, sd)
    return checks.baseline(pred, y)


def shuffled_doubt(check):
    def trial(rng, faulty):
        _, mean, sd, y = regression(rng)
        return check(gaussians(mean, rng.permutation(sd) if faulty else sd), y)

    return trial


def unfamiliar(rng, faulty):
    x, y = linear_data(rng, 100)
    fitted, by = fit(x, y), "aleatoric" if faulty else "epistemic"
    return checks.ood_detection(fitted.predict(x), fitted.predict(3 * x), by)


def skewed_noise(rng, faulty):
    x, y = linear_data(rng, ROWS)
    y = x[:, 0] + rng.lognormal(size=ROWS) - 1.65 if faulty else y
    return checks.loo_pit(fit(x, y))


def prior_conflict(rng, faulty):
    x, y = linear_data(rng, ROWS, slope=60.0 if faulty else 1.0)
    return checks.prior_sensitivity(fit(x, y, ClosedForm(draws=2000)))


def short_chains(rng, faulty):
    x, y = linear_data(rng, 40, 0.9)
    method = uq.NUTS(warmup=10, draws=100, max_tree_depth=1) if faulty else uq.NUTS()
    return fit(x, y, method, int(rng.integers(2**31))).diagnose()


def simulation(fault, replicates=60):
    def trial(rng, faulty):
        x, y = linear_data(rng, 20, 0.98)
        method, seed = ClosedForm(fault if faulty else None, 99), int(rng.integers(2**31))
        return checks.sbc(
            linear, x, y, method=method, replicates=replicates, seed=seed, progress=False
        )

    return trial


def fixed_spread(rng, faulty):
    x, y = linear_data(rng, ROWS)
    method, seed = ClosedForm("fixed spread" if faulty else None), int(rng.integers(2**31))
    return checks.disentanglement(linear, x, y, method=method, seed=seed, progress=False)


TRIALS = {
    ("coverage", "sd halved"): halved(checks.coverage),
    ("pit", "sd halved"): halved(checks.pit),
    ("qq", "sd halved"): halved(checks.qq),
    ("by_group", "constant noise on heteroscedastic data"): constant_noise,
    ("reliability", "logits doubled"): doubled_logits,
    ("baseline", "only the marginal is predicted"): marginal,
    ("error_detection", "sds shuffled over rows"): shuffled_doubt(checks.error_detection),
    ("risk_coverage", "sds shuffled over rows"): shuffled_doubt(checks.risk_coverage),
    ("ood_detection", "doubt that ignores the input"): unfamiliar,
    ("loo_pit", "Gaussian noise on skewed data"): skewed_noise,
    ("prior_sensitivity", "a slope 12 prior sds out"): prior_conflict,
    ("diagnose", "unconverged chains"): short_chains,
    ("sbc", "mean-field on a correlated posterior"): simulation("mean-field"),
    ("sbc", "the prior is returned"): simulation("prior"),
    ("disentanglement", "the epistemic part ignores data size"): fixed_spread,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", uq.UQWarning)

    def failures(trial, faulty):
        return sum(not trial(np.random.default_rng(s), faulty).ok for s in range(arguments.seeds))

    rows, false_alarms = [], {}
    for (name, fault), trial in TRIALS.items():
        if not arguments.only or name in arguments.only:
            if name not in false_alarms:
                false_alarms[name] = failures(trial, False)
            rows.append((name, fault, false_alarms[name], failures(trial, True)))
    print(f"Out of {arguments.seeds} seeds:")
    table = pd.DataFrame(rows, columns=["check", "planted fault", "false alarms", "detections"])
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
