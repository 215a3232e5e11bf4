"""Binned gaps between stated probability and observed frequency."""

from typing import Literal

import numpy as np

Binning = Literal["width", "mass"]


def bin_of(p: np.ndarray, bins: int, binning: Binning) -> np.ndarray:
    """The bin of each probability. Equal probabilities always share one."""
    edges = np.linspace(0, 1, bins + 1)[1:-1]
    return np.searchsorted(edges if binning == "width" else np.quantile(p, edges), p)


def gap_terms(p: np.ndarray, happened: np.ndarray, bins: int, binning: Binning) -> np.ndarray:
    """One term a row, whose mean is Σ_b (n_b / n) |frequency_b − probability_b|.

    That is the expected calibration error (Naeini et al. 2015), and the terms' spread gives its
    standard error by the delta method.
    """
    which = bin_of(p, bins, binning)
    return (happened - p) * np.sign(np.bincount(which, happened - p))[which]
