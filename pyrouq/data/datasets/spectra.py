"""Simulated gamma spectra, in the manner of the case in Daniel (2022).

A spectrum counts photons in 24 channels up to 1,500 keV. Each line of an isotope gives a blurred
photopeak and a flat Compton shelf, over a falling background. It is a cartoon of a detector.
"""

from functools import cache

import numpy as np
from scipy.special import gammaincinv, ndtr, softmax

from pyrouq.data.datasets.toy import Toy, Truth, generator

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
    rng = generator(n, seed)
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
    rng = generator(n, seed)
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
