"""Toy problems with a numeric target."""

import numpy as np
from scipy.special import softmax

from pyrouq.data.datasets.toy import Toy, Truth, generator


def changing_noise(n: int = 2000, seed: int | None = 0) -> Toy:
    """y = sin 2x + noise, whose sd grows tenfold, from 0.05 at x = −2 to 0.5 at x = 2.

    Examples
    --------
    >>> changing_noise().truth([-2, 2]).sd.round(2)
    array([0.05, 0.5 ])
    """
    rng = generator(n, seed)
    x = rng.uniform(-2, 2, (n, 1))
    truth = _changing_noise(x)
    return Toy(x, rng.normal(truth.mean, truth.sd), _changing_noise)  # type: ignore[arg-type]


def _changing_noise(x: np.ndarray) -> Truth:
    return Truth(np.sin(2 * x[:, 0]), 0.05 * 10 ** ((x[:, 0] + 2) / 4))


def dice(n: int = 2000, seed: int | None = 0) -> Toy:
    """y is the sum of x dice, for x from 1 to 10: noise that no amount of data removes.

    Example 1 of Del Corso et al. (2025).

    Examples
    --------
    >>> dice().truth([2]).mean
    array([7.])
    """
    rng = generator(n, seed)
    x = rng.integers(1, 11, (n, 1))
    y = (rng.integers(1, 7, (n, 10)) * (np.arange(10) < x)).sum(1)
    return Toy(x.astype(float), y.astype(float), _dice)


def _dice(x: np.ndarray) -> Truth:
    return Truth(3.5 * x[:, 0], np.sqrt(35 / 12 * x[:, 0]))


_BLUR = 0.05


def bimodal_inverse(n: int = 2000, seed: int | None = 0) -> Toy:
    """Recover y, uniform on (−1, 1), from x = y² + noise: both ±√x fit, and their mean does not.

    An inverse problem in the manner of Bishop (1994), "Mixture density networks".

    Examples
    --------
    >>> bimodal_inverse().truth([0.25]).modes
    array([[-0.5,  0.5]])
    """
    rng = generator(n, seed)
    y = rng.uniform(-1, 1, n)
    return Toy(rng.normal(y**2, _BLUR)[:, None], y, _bimodal_inverse)


def _bimodal_inverse(x: np.ndarray) -> Truth:
    squares = ((np.arange(500) + 0.5) / 500) ** 2
    posterior = softmax(-0.5 * ((x - squares) / _BLUR) ** 2, axis=1)
    modes = np.sqrt(x.clip(0, 1)) * [-1, 1]
    return Truth(np.zeros(len(x)), np.sqrt(posterior @ squares), modes=modes)


def correlated_position(n: int = 2000, seed: int | None = 0) -> Toy:
    """A 2-D position from two readings in (−1, 1), with errors correlated by 0.8 x₁.

    Examples
    --------
    >>> correlated_position().truth([[0.5, 0.0]]).correlation
    array([0.4])
    """
    rng = generator(n, seed)
    x, (first, second) = rng.uniform(-1, 1, (n, 2)), rng.normal(size=(2, n))
    mean, sd, rho = _position(x)
    errors = np.stack([first, rho * first + np.sqrt(1 - rho**2) * second], 1)
    return Toy(x, mean + sd * errors, _correlated_position)


def _position(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    a, b = x.T
    mean = np.stack([a + 0.3 * b**2, b + 0.3 * np.sin(2 * a)], 1)
    sd = np.stack([0.15 + 0.05 * b, 0.1 + 0.1 * b**2], 1)
    return mean, np.abs(sd), 0.8 * a.clip(-1, 1)


def _correlated_position(x: np.ndarray) -> Truth:
    mean, sd, rho = _position(x)
    return Truth(mean, sd, correlation=rho)


_CIRCLE_SD = 0.05


def circle(n: int = 2000, seed: int | None = 0) -> Toy:
    """y = cos x₁ + sin x₂ + noise of sd 0.05, sampled on the unit circle only.

    Inside the circle and outside it a model is guessing, and should say so (Daniel 2022).

    Examples
    --------
    >>> circle().truth([[0.0, 0.0]]).mean
    array([1.])
    """
    rng = generator(n, seed)
    angle = rng.uniform(0, 2 * np.pi, n)
    x = np.stack([np.cos(angle), np.sin(angle)], 1)
    return Toy(x, rng.normal(_surface(x), _CIRCLE_SD), _circle)


def _surface(x: np.ndarray) -> np.ndarray:
    return np.cos(x[:, 0]) + np.sin(x[:, 1])


def _circle(x: np.ndarray) -> Truth:
    return Truth(_surface(x), np.full(len(x), _CIRCLE_SD))
