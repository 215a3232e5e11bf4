"""The kinds of model, and the defaults and the diagnosis that each one gets.

A statistical model has few parameters, which mean something, and usually one mode: its chains
can converge, and are judged by those parameters. A net has many weights and many equal modes: only
its predictions converge, and trained to the end it overfits.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

_NUTS_ROWS = 200_000
_SAMPLED_WEIGHTS = 200_000
_FULL_BATCH_WORK = 1e7  # Multiplications in one pass over the rows.
_FEW_ROWS = 3000  # Up to here a minibatch saves little, and twice that work is allowed.


class Size(NamedTuple):
    """What ``method="auto"`` goes by. `row_cost` is in multiplications."""

    rows: int
    unknowns: int
    row_cost: int
    independent_rows: bool


def _method_for_statistical(size: Size) -> tuple[str, str]:
    if size.rows <= _NUTS_ROWS or not size.independent_rows:
        return "nuts", f"a statistical model with {size.unknowns:,} unknowns"
    return "sghmc", f"{size.rows:,} rows call for minibatches"


def _method_for_net(size: Size) -> tuple[str, str]:
    if size.unknowns > _SAMPLED_WEIGHTS:
        return "svi", f"{size.unknowns:,} weights are too many to keep draws of"
    net = f"a net with {size.unknowns:,} weights on {size.rows:,} rows"
    most = _FULL_BATCH_WORK * (2 if size.rows <= _FEW_ROWS else 1)
    if size.rows * size.row_cost <= most or not size.independent_rows:
        return "mclmc", net
    return "sghmc", f"{net} calls for minibatches"


@dataclass(frozen=True, kw_only=True)
class ModelKind:
    """Every default that differs between kinds. A model may `replace` some with its own.

    A field named for a method and one of its settings, such as `sghmc_step_size`, is that
    setting's default.

    Attributes
    ----------
    dtype
        The precision that a Pyro function of this kind is run in, if it allows that.
    method_for, preferred_method
        The rule behind ``method="auto"``, which gives a name and a reason; and a name that
        overrules it.
    optimizer
        "adam" is a fixed run, on minibatches where the rows are many. "lbfgs" is a short run of
        Adam on all the rows, and then L-BFGS to convergence.
    overfits
        Whether methods stop early, and tune themselves on held-out rows.
    warm_start
        Whether chains start from MAP fits that were stopped early, and not near the prior.
    dense_mass_up_to, mclmc_dense_up_to
        Up to this many dimensions, the mass matrix learns correlations as well as scales.
    nuts_steps
        The leapfrog steps to expect for a draw, which decide whether compiling pays.
    mclmc_tuning
        "converge" tunes chains that will all reach one posterior. "explore" runs as many as the
        budget allows, each in its own mode, and goes on adapting their step sizes.
    svi_tolerance, svi_tolerance_per_row, svi_window
        The ELBO has levelled off when it gains fewer nats than the first two add up to. It is
        recorded once in each window of this many steps.
    svi_settings
        A model's own values for any setting of `SVI` that the user left open.
    laplace_curvature
        None where the number of weights decides it.
    judged_by
        What R-hat, ESS, simulation-based calibration and prior sensitivity are worked out for.
    least_bfmi
        An E-BFMI below this is a problem. None where it is not checked.
    droppable_chains
        The share of chains that may be dropped as stuck with a notice, and no problem. None where
        even a restart is a problem, since it may hide a mode.
    tree_depth_advice
        Ends the note on draws that reached the greatest tree depth.
    doubts_at_mode
        What is wrong with a fit of this model that stops at a mode, each with what to try.
    """

    name: Literal["statistical", "net"]
    dtype: torch.dtype
    method_for: Callable[[Size], tuple[str, str]]
    preferred_method: str | None = None

    optimizer: Literal["lbfgs", "adam"]
    overfits: bool
    map_starts: int

    warm_start: bool
    dense_mass_up_to: int
    nuts_draws: int
    nuts_warmup: int
    nuts_steps: int
    hmc_draws: int
    hmc_warmup: int
    hmc_leapfrog_steps: int
    mclmc_tuning: Literal["converge", "explore"]
    mclmc_dense_up_to: int
    mclmc_energy_error: float
    sghmc_chains: int
    sghmc_cycles: int
    sghmc_draws: int
    sghmc_step_size: float

    svi_estimator: Literal["plain", "local"]
    svi_learning_rate: float
    svi_particles: int
    svi_tolerance: float = 0.0
    svi_tolerance_per_row: float = 0.0
    svi_window: int
    svi_settings: Mapping[str, Any] = field(default_factory=dict)
    laplace_curvature: Literal["exact"] | None
    ensemble_bootstrap: bool
    bootstrap_members: int

    judged_by: Literal["parameters", "predictions"]
    least_bfmi: float | None
    droppable_chains: float | None
    tree_depth_advice: str
    doubts_at_mode: tuple[str, ...] = ()


STATISTICAL = ModelKind(
    name="statistical",
    dtype=torch.float64,
    method_for=_method_for_statistical,
    optimizer="lbfgs",
    overfits=False,
    map_starts=3,
    warm_start=False,
    dense_mass_up_to=50,
    nuts_draws=1000,
    nuts_warmup=1000,
    nuts_steps=15,
    hmc_draws=1000,
    hmc_warmup=500,
    hmc_leapfrog_steps=5,
    mclmc_tuning="converge",
    mclmc_dense_up_to=100,
    mclmc_energy_error=1e-5,
    sghmc_chains=4,
    sghmc_cycles=4,
    sghmc_draws=500,
    sghmc_step_size=0.02,
    svi_estimator="plain",
    svi_learning_rate=0.05,
    svi_particles=4,
    svi_tolerance=0.01,
    svi_window=50,
    laplace_curvature="exact",
    ensemble_bootstrap=True,
    bootstrap_members=50,
    judged_by="parameters",
    least_bfmi=0.2,
    droppable_chains=None,
    tree_depth_advice=": rescale the model's sites.",
)

NET = ModelKind(
    name="net",
    dtype=torch.float32,
    method_for=_method_for_net,
    optimizer="adam",
    overfits=True,
    map_starts=1,
    warm_start=True,
    dense_mass_up_to=0,
    nuts_draws=200,
    nuts_warmup=200,
    nuts_steps=1000,
    hmc_draws=200,
    hmc_warmup=200,
    hmc_leapfrog_steps=100,
    mclmc_tuning="explore",
    mclmc_dense_up_to=0,
    mclmc_energy_error=5e-3,
    sghmc_chains=8,
    sghmc_cycles=1,
    sghmc_draws=60,
    sghmc_step_size=0.01,
    svi_estimator="local",
    svi_learning_rate=0.01,
    svi_particles=1,
    svi_tolerance_per_row=0.03,
    svi_window=150,
    laplace_curvature=None,
    ensemble_bootstrap=False,
    bootstrap_members=10,
    judged_by="predictions",
    least_bfmi=None,
    droppable_chains=0.25,
    tree_depth_advice=", and usual on a net.",
)
