"""Toy problems whose truth is known, to test what a method claims about its own uncertainty.

A spectrum counts photons in 24 channels up to 1,500 keV. Each line of an isotope gives a blurred
photopeak and a flat Compton shelf, over a falling background. It is a cartoon of a detector.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
from scipy.special import entr, gammaincinv, ndtr, softmax

from pyrouq.data.frames import numeric_array
from pyrouq.errors import InputError

__all__ = [
    "Toy",
    "Truth",
    "bimodal_inverse",
    "changing_noise",
    "circle",
    "correlated_position",
    "dice",
    "four_gaussians",
    "gamma_classes",
    "gamma_proportions",
    "hidden_variable",
]


@dataclass(frozen=True, eq=False)
class Truth:
    """The exact distribution of y given x. What does not apply to a problem is None.

    Attributes
    ----------
    mean, sd
        ``(row,)``, or ``(row, output)``. All of `sd` is aleatoric.
    probs
        ``(row, class)``, with the classes in sorted order.
    correlation
        ``(row,)``, between the errors of two outputs.
    modes
        ``(row, mode)``, where the distribution has several.
    """

    mean: np.ndarray | None = None
    sd: np.ndarray | None = None
    probs: np.ndarray | None = None
    correlation: np.ndarray | None = None
    modes: np.ndarray | None = None

    @property
    def entropy(self) -> np.ndarray | None:
        """``(row,)``: of `probs`, in nats."""
        return None if self.probs is None else entr(self.probs).sum(-1)


@dataclass(frozen=True, eq=False)
class Toy:
    """Rows ``x``, of shape ``(row, feature)``, their targets ``y``, and the truth behind them."""

    x: np.ndarray
    y: np.ndarray
    exact: Callable[[np.ndarray], Truth] = field(repr=False)

    def truth(self, x: Any = None) -> Truth:
        """The distribution of y at these inputs; by default, at the sample's own."""
        values = self.x if x is None else np.atleast_1d(numeric_array(x, "x")).astype(np.float64)
        width = self.x.shape[1]
        if values.shape[1:] not in ((width,), () if width == 1 else None):
            raise InputError(f"x has shape {values.shape}, and this problem needs (row, {width}).")
        return self.exact(values.reshape(len(values), width))

    def __repr__(self) -> str:
        return f"Toy(x: {self.x.shape}, y: {self.y.shape})"


def changing_noise(n: int = 2000, seed: int | None = 0) -> Toy:
    """y = sin 2x + noise, whose sd grows tenfold, from 0.05 at x = −2 to 0.5 at x = 2.

    Examples
    --------
    >>> changing_noise().truth([-2, 2]).sd.round(2)
    array([0.05, 0.5 ])
    """
    rng = _generator(n, seed)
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
    rng = _generator(n, seed)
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
    rng = _generator(n, seed)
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
    rng = _generator(n, seed)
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
    rng = _generator(n, seed)
    angle = rng.uniform(0, 2 * np.pi, n)
    x = np.stack([np.cos(angle), np.sin(angle)], 1)
    return Toy(x, rng.normal(_surface(x), _CIRCLE_SD), _circle)


def _surface(x: np.ndarray) -> np.ndarray:
    return np.cos(x[:, 0]) + np.sin(x[:, 1])


def _circle(x: np.ndarray) -> Truth:
    return Truth(_surface(x), np.full(len(x), _CIRCLE_SD))


def hidden_variable(n: int = 2000, seed: int | None = 0, *, reveal: bool = False) -> Toy:
    """y is whether x₃ > ½. Without x₃ it is a coin toss; with `reveal`, it is certain.

    What counts as noise depends on what is measured: Remark 1 of Del Corso et al. (2025).

    Examples
    --------
    >>> hidden_variable().truth([[1.0, 2.0]]).entropy.round(3)
    array([0.693])
    >>> hidden_variable(reveal=True).truth([[1.0, 2.0, 0.9]]).probs
    array([[0., 1.]])
    """
    x = _generator(n, seed).uniform(0, [2 * np.pi, 2 * np.pi, 1], (n, 3))
    return Toy(x if reveal else x[:, :2].copy(), x[:, 2] > 0.5, _hidden_variable)


def _hidden_variable(x: np.ndarray) -> Truth:
    p = (x[:, 2] > 0.5).astype(float) if x.shape[1] == 3 else np.full(len(x), 0.5)
    return Truth(probs=np.stack([1 - p, p], 1))


_CENTRES = np.array([[-3.0, 2.5], [3.0, 2.5], [-0.8, -1.5], [0.8, -1.5]])
_SDS = np.array([0.8, 1.2, 1.0, 1.0])


def four_gaussians(n: int = 2000, seed: int | None = 0) -> Toy:
    """Four equally likely classes in the plane: "a" and "b" apart, "c" and "d" overlapping.

    Bayes' theorem gives the exact entropy (after Daniel 2022).

    Examples
    --------
    >>> four_gaussians().truth([[0.0, -2.0]]).probs.round(2)
    array([[0. , 0. , 0.5, 0.5]])
    """
    rng = _generator(n, seed)
    codes = rng.integers(4, size=n)
    x = rng.normal(_CENTRES[codes], _SDS[codes, None])
    return Toy(x, np.array(list("abcd"))[codes], _four_gaussians)


def _four_gaussians(x: np.ndarray) -> Truth:
    squared = ((x[:, None] - _CENTRES) ** 2).sum(-1)
    return Truth(probs=softmax(-squared / (2 * _SDS**2) - 2 * np.log(_SDS), axis=1))


# The main lines, in keV, with rough relative intensities.
_LINES = {
    "Ba-133": {81: 0.3, 303: 0.15, 356: 0.55},
    "Co-60": {1173: 0.5, 1332: 0.5},
    "Cs-137": {662: 1.0},
    "Na-22": {511: 0.64, 1275: 0.36},
}
_EDGES = np.linspace(0, 1500, 25)
_ELECTRON_KEV = 511
_CONCENTRATION = 2.0


@cache
def _templates() -> np.ndarray:
    """``(isotope, channel)``: where one photon lands."""
    shapes = np.zeros((len(_LINES), len(_EDGES) - 1))
    for shape, lines in zip(shapes, _LINES.values(), strict=True):
        for energy, intensity in lines.items():
            peak = np.diff(ndtr((_EDGES - energy) / (1.5 * energy**0.5)))
            compton_edge = energy * (1 - 1 / (1 + 2 * energy / _ELECTRON_KEV))
            shape += intensity * (peak + np.diff(_EDGES.clip(0, compton_edge)) / compton_edge)
    background = softmax(-_EDGES[1:] / 500)
    return 0.7 * shapes / shapes.sum(1, keepdims=True) + 0.3 * background


def gamma_classes(n: int = 2000, seed: int | None = 0) -> Toy:
    """Name the isotope from a spectrum of about 10 photons, too few to be sure.

    Examples
    --------
    >>> spectra = gamma_classes(100)
    >>> spectra.x.shape, sorted(set(spectra.y.tolist()))
    ((100, 24), ['Ba-133', 'Co-60', 'Cs-137', 'Na-22'])
    """
    rng = _generator(n, seed)
    codes = rng.integers(len(_LINES), size=n)
    x = rng.poisson(10 * _templates()[codes]).astype(float)
    return Toy(x, np.array(list(_LINES))[codes], _gamma_classes)


def _gamma_classes(x: np.ndarray) -> Truth:
    return Truth(probs=softmax(x @ np.log(_templates()).T, axis=1))


def gamma_proportions(n: int = 2000, seed: int | None = 0) -> Toy:
    """The shares of Ba-133, Co-60, Cs-137 and Na-22 in a source, from about 300 photons.

    The shares are Dirichlet(2). The truth is their posterior, by quasi-Monte Carlo.

    Examples
    --------
    >>> gamma_proportions(3).y.sum(1).round(9)
    array([1., 1., 1.])
    """
    rng = _generator(n, seed)
    y = rng.dirichlet([_CONCENTRATION] * len(_LINES), n)
    return Toy(rng.poisson(300 * y @ _templates()).astype(float), y, _gamma_proportions)


def _gamma_proportions(x: np.ndarray) -> Truth:
    from scipy.stats import qmc

    gammas = gammaincinv(_CONCENTRATION, qmc.Sobol(len(_LINES), seed=0).random_base2(14))
    shares = gammas / gammas.sum(1, keepdims=True)
    log_rates, powers = np.log(shares @ _templates()), np.hstack([shares, shares**2])
    blocks = np.array_split(x, len(x) // 200 + 1)
    moments = np.vstack([softmax(block @ log_rates.T, axis=1) @ powers for block in blocks])
    mean, square = np.split(moments, 2, axis=1)
    return Truth(mean, np.sqrt((square - mean**2).clip(0)))


def _generator(n: int, seed: int | None) -> np.random.Generator:
    """A private random stream for `n` rows."""
    if not isinstance(n, Integral) or n < 1:
        raise InputError(f"n={n!r}: give a whole number of rows, at least 1.")
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise InputError(f"seed={seed!r}: give a whole number of at least 0, or None.")
    return np.random.default_rng(seed)
