"""What pyrouq takes each site of a model to be."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from pyrouq.core.isolation import isolated
from pyrouq.fitting.fit import bind
from pyrouq.fitting.labels import account_table
from pyrouq.protocols import Model


def describe(
    model: Model | Callable[..., Any], x: Any = None, y: Any = None, **options: Any
) -> pd.DataFrame:
    """The role of each site, which decides how it is predicted, split and left out.

    ``infer={"role": ...}`` on a site overrules what was found. Nothing is fitted.

    Parameters
    ----------
    model, x, y, **options
        As for `uq.fit`, with options such as ``groups`` and ``target``.

    Returns
    -------
    DataFrame
        Indexed by site: its ``role``, ``dims`` and ``shape``, the sites and data that it
        ``depends_on``, and a ``note`` where the program could not settle the role.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model(x, y=None):
    ...     slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    ...     with pyro.plate("row", len(x)):
    ...         true = pyro.sample("true", dist.Normal(0.0, 1.0))
    ...         pyro.sample("measured", dist.Normal(true, 0.5), obs=x)
    ...         pyro.sample("y", dist.Normal(slope * true, 0.1), obs=y)
    >>> uq.describe(model, [0.1, 0.5, 0.9], [0.3, 1.1, 1.7])["role"].to_dict()
    {'slope': 'parameter', 'true': 'row effect', 'measured': 'input', 'y': 'outcome'}
    """
    with isolated(0):
        return account_table(bind(model, x, y, **options), {})
