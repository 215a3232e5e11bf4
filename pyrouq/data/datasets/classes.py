"""Toy problems with class labels."""

import numpy as np
from scipy.special import softmax

from pyrouq.data.datasets.toy import Toy, Truth, generator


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
    x = generator(n, seed).uniform(0, [2 * np.pi, 2 * np.pi, 1], (n, 3))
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
    rng = generator(n, seed)
    codes = rng.integers(4, size=n)
    x = rng.normal(_CENTRES[codes], _SDS[codes, None])
    return Toy(x, np.array(list("abcd"))[codes], _four_gaussians)


def _four_gaussians(x: np.ndarray) -> Truth:
    squared = ((x[:, None] - _CENTRES) ** 2).sum(-1)
    return Truth(probs=softmax(-squared / (2 * _SDS**2) - 2 * np.log(_SDS), axis=1))
