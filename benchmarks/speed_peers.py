"""The peers' side of benchmarks/speed.py: stock Pyro, BlackJAX and NumPyro on the same problems.

The net has two tanh layers, N(0, 1) priors, and a mean and a softplus sd as outputs. Each function
returns seconds, with compilation left out.
"""

import time
from itertools import pairwise

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_uniform


def timed(fn):
    started = time.perf_counter()
    fn()
    return time.perf_counter() - started


def pyro_net(hierarchical=False, batch_size=None):
    """The net as a Pyro user would write it."""

    def model(x, y=None):
        layers = []
        for i, (n_in, n_out) in enumerate(pairwise([x.shape[1], 16, 16, 2])):
            scale = pyro.sample(f"scale{i}", dist.HalfNormal(1.0)) if hierarchical else 1.0
            w = pyro.sample(f"w{i}", dist.Normal(0.0, scale).expand([n_in, n_out]).to_event(2))
            b = pyro.sample(f"b{i}", dist.Normal(0.0, 1.0).expand([n_out]).to_event(1))
            layers.append((w, b))
        with pyro.plate("row", len(x), subsample_size=batch_size) as rows:
            h, y = (x[rows], y[rows]) if batch_size else (x, y)
            for i, (w, b) in enumerate(layers):
                h = (h.tanh() if i else h) @ w + b
            sd = torch.nn.functional.softplus(h[:, 1]) + 1e-6
            pyro.sample("y", dist.Normal(h[:, 0], sd), obs=y)

    return model


def pyro_leapfrog(model, x, y):
    calls = []

    def counted(*args):
        calls.append(time.perf_counter())
        model(*args)

    start = init_to_uniform(radius=0.1)
    kernel = NUTS(
        counted, step_size=1e-5, adapt_step_size=False, max_tree_depth=8, init_strategy=start
    )
    MCMC(kernel, 8, warmup_steps=0, disable_progbar=True).run(x, y)
    return (calls[-1] - calls[100]) / (len(calls) - 101)


def pyro_svi_step(x, y, batch_size):
    model = pyro_net(batch_size=batch_size)
    with pyro.get_param_store().scope():
        svi = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
        svi.step(x, y)
        return timed(lambda: [svi.step(x, y) for _ in range(300)]) / 300


def pyro_predictive(x, draws):
    model = pyro_net()
    sites = pyro.poutine.trace(model).get_trace(x).nodes.items()
    weights = {name: site["value"] for name, site in sites if name[0] in "wb"}
    samples = {name: torch.randn(draws, *value.shape) for name, value in weights.items()}
    return timed(lambda: Predictive(model, samples)(x))


def jax_log_density(x, y, width, rows_last):
    import jax
    import jax.numpy as jnp

    shapes = list(pairwise([x.shape[1], width, width, 2]))
    sizes = [size for n_in, n_out in shapes for size in (n_in * n_out, n_out)]
    inputs, y = jnp.array(x.T.copy() if rows_last else x), jnp.array(y)

    def log_density(z):
        parts, h = jnp.split(z, np.cumsum(sizes)[:-1]), inputs
        for i, (n_in, n_out) in enumerate(shapes):
            w, b, h = parts[2 * i], parts[2 * i + 1], jnp.tanh(h) if i else h
            h = (
                w.reshape(n_out, n_in) @ h + b[:, None]
                if rows_last
                else h @ w.reshape(n_in, -1) + b
            )
        mean, raw = h if rows_last else h.T
        likelihood = jax.scipy.stats.norm.logpdf(y, mean, jax.nn.softplus(raw) + 1e-6)
        return likelihood.sum() - (z**2).sum() / 2

    return log_density, sum(sizes)


def blackjax_step(x, y, width, rows_last, chains, steps):
    """For each chain, with the integrator that takes one gradient a step, as ours does."""
    import blackjax
    import jax

    log_density, dim = jax_log_density(x, y, width, rows_last)
    integrator = blackjax.mcmc.integrators.isokinetic_velocity_verlet
    kernel = blackjax.mclmc(log_density, L=10.0, step_size=1e-3, integrator=integrator)

    def chain(key):
        state = kernel.init(0.1 * jax.random.normal(key, (dim,)), key)
        keys = jax.random.split(key, steps)
        return jax.lax.scan(lambda s, k: (kernel.step(k, s)[0], None), state, keys)[0].position

    keys = jax.random.split(jax.random.key(0), chains)
    run = jax.jit(jax.vmap(chain) if chains > 1 else lambda keys: chain(keys[0]))
    run(keys).block_until_ready()
    return timed(lambda: run(keys).block_until_ready()) / (steps * chains)


def numpyro_leapfrog(x, y, rows_last):
    import jax
    from numpyro.infer.hmc import hmc

    log_density, dim = jax_log_density(x, y, 16, rows_last)
    init, step = hmc(lambda z: -log_density(z), algo="NUTS")
    start = 0.1 * jax.random.normal(jax.random.key(0), (dim,))
    state = init(start, 0, step_size=1e-6, adapt_step_size=False, adapt_mass_matrix=False)
    run = jax.jit(lambda s: jax.lax.scan(lambda s, _: (n := step(s), n.num_steps), s, length=10)[1])
    steps = int(run(state).sum())
    return timed(lambda: run(state).block_until_ready()) / steps
