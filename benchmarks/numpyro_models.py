"""posteriordb's models for NumPyro. Each takes the entry's data, as a dict of arrays."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro import deterministic, factor, sample
from numpyro.distributions import constraints

numpyro.enable_x64()


def flat(name, support=constraints.real, shape=()):
    return sample(name, dist.ImproperUniform(support, (), shape))


def eight_schools(d):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = deterministic("theta", mu + tau * sample("z", dist.Normal(jnp.zeros(8))))
    sample("y", dist.Normal(theta, d["sigma"]), obs=d["y"])


def kidiq(d):
    beta, sigma = flat("beta", shape=(2,)), sample("sigma", dist.HalfCauchy(2.5))
    sample("y", dist.Normal(beta[0] + beta[1] * d["mom_iq"], sigma), obs=d["kid_score"])


def earnings(d):
    beta, sigma = flat("beta", shape=(3,)), flat("sigma", constraints.positive)
    mean = beta[0] + beta[1] * d["height"] + beta[2] * d["male"]
    sample("y", dist.Normal(mean, sigma), obs=jnp.log(d["earn"]))


def kilpisjarvi(d):
    alpha = sample("alpha", dist.Normal(d["pmualpha"], d["psalpha"]))
    beta = sample("beta", dist.Normal(d["pmubeta"], d["psbeta"]))
    sample("y", dist.Normal(alpha + beta * d["x"], flat("sigma", constraints.positive)), obs=d["y"])


def garch(d):
    mu, alpha0 = flat("mu"), flat("alpha0", constraints.positive)
    alpha1 = sample("alpha1", dist.Beta(1, 2))
    beta1 = sample("beta1", dist.Uniform(0, 1 - alpha1))

    def step(variance, y):
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, variance

    _, variances = jax.lax.scan(step, d["sigma1"] ** 2, d["y"])
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=d["y"])


def covariance(x):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    return alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))


def gp_regression(d):
    total = covariance(d["x"]) + sample("sigma", dist.HalfNormal(1)) * jnp.eye(len(d["x"]))
    sample("y", dist.MultivariateNormal(0, total), obs=d["y"])


def gp_poisson(d):
    root = jnp.linalg.cholesky(covariance(d["x"]) + 1e-10 * jnp.eye(len(d["x"])))
    f = deterministic("f", root @ sample("z", dist.Normal(jnp.zeros(len(d["x"])))))
    sample("y", dist.Poisson(jnp.exp(f)), obs=d["k"])


def hidden_markov(d):
    rows = [sample(f"theta{k + 1}", dist.Dirichlet(d["alpha"][k])) for k in range(2)]
    phi, lam = (flat(n, constraints.positive_ordered_vector, (2,)) for n in ("phi", "lambda"))
    factor("prior", dist.Normal(jnp.array([0.0, 3.0])).log_prob(jnp.stack([phi, lam])).sum())
    seen = jnp.log(phi * lam) - d["u"][:, None] * phi - d["v"][:, None] * lam
    moves = jnp.log(jnp.stack(rows))

    def step(forward, now):
        return logsumexp(forward[:, None] + moves, 0) + now, None

    factor("y", logsumexp(jax.lax.scan(step, seen[0], seen[1:])[0]))


def lotka_volterra(d, steps=3):
    loc, scale = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
    theta = sample("theta", dist.TruncatedNormal(loc, scale, low=0))
    sigma = sample("sigma", dist.LogNormal(-1, jnp.ones(2)))
    z_init = sample("z_init", dist.LogNormal(jnp.log(10), jnp.ones(2)))

    def slope(z):
        return jnp.array([theta[0] - theta[1] * z[1], theta[3] * z[0] - theta[2]]) * z

    def step(z, h):
        k1 = slope(z)
        k2 = slope(z + h / 2 * k1)
        k3 = slope(z + h / 2 * k2)
        z = z + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(z + h * k3))
        return z, z

    _, path = jax.lax.scan(step, z_init, jnp.repeat(jnp.diff(d["ts"], prepend=0) / steps, steps))
    z = jnp.vstack([z_init, path[steps - 1 :: steps]])
    sample("y", dist.LogNormal(jnp.log(z), sigma), obs=jnp.vstack([d["y_init"], d["y"]]))
