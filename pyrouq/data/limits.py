"""Sizes past which pyrouq refuses at once, and does not run out of memory later."""

from pyrouq.errors import InputError

MAX_CATEGORIES = 1_000
"""Levels of one predictor: each is a feature."""

MAX_CLASSES = 10_000
"""Classes found in a target: each is an output, and a probability for every draw and row."""

MAX_ENCODED_CELLS = 1_000_000_000
"""Rows × features of an encoded table, which is built in float64."""

MAX_DRAWN_VALUES = 1_000_000_000
"""Draws × latent values that a fit keeps: 4 GB in float32."""


def require_room_for_draws(draws: int, values: int) -> None:
    """Refuse to keep `draws` draws, over all chains, of `values` latent numbers each."""
    if draws * values > MAX_DRAWN_VALUES:
        raise InputError(
            f"{draws:,} draws of {values:,} latent values are {draws * values:,} numbers, and the "
            f"limit is {MAX_DRAWN_VALUES:,}. Keep at most {MAX_DRAWN_VALUES // values:,} draws "
            "over all chains, or give fewer weights a posterior, as BNN(stochastic='last') does."
        )


def require_room_for_table(rows: int, features: int) -> None:
    """Refuse to encode a table this large."""
    if rows * features > MAX_ENCODED_CELLS:
        raise InputError(
            f"{rows:,} rows of {features:,} encoded features are {rows * features:,} numbers, and "
            f"the limit is {MAX_ENCODED_CELLS:,}. Each category is a feature: merge rare ones, or "
            "pass the rows in batches."
        )
