"""The account of a Pyro program: what each site is. Everything downstream reads this."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from pyrouq.core.storable import Storable

PARAMETER, POINT, GROUP_EFFECT = "parameter", "point", "group effect"
ROW_EFFECT, STATE, FUNCTION = "row effect", "state", "function"
OUTCOME, INPUT, DERIVED = "outcome", "input", "derived"
PRIOR_TERM, LIKELIHOOD_TERM = "prior term", "likelihood term"
PER_ROW = (ROW_EFFECT, STATE, FUNCTION)

Order = Literal["apart", "series", "coupled", "unknown"]


@dataclass(frozen=True)
class SiteRole(Storable, stored_as="program.SiteRole"):
    """One line of the account.

    Attributes
    ----------
    reads
        The sites that its density is worked out from, with no other site in between.
    uses, observes
        The data that its distribution, and an observed site's value, are worked out from.
    axis
        The axis of its value that runs along the rows, or along a group effect's levels.
    lag
        How many fewer entries than rows it has, as 1 for ``obs=y[1:]``. Its last is the last row's.
    joint
        Whether its own distribution ties its rows together.
    indexed
        Whether rows look a state up by an input, such as their time.
    carried
        Whether other rows read an outcome's value.
    note
        What could not be settled, and how to overrule it.
    """

    role: str
    reads: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    observes: tuple[str, ...] = ()
    axis: int | None = None
    lag: int = 0
    joint: bool = False
    indexed: bool = False
    carried: bool = False
    note: str = ""

    @property
    def has_row_terms(self) -> bool:
        return self.axis is not None and not self.joint and self.role != GROUP_EFFECT


@dataclass(frozen=True)
class Account(Storable, stored_as="handwritten.Structure"):
    """The declarations that a packaged model makes for itself.

    Attributes
    ----------
    target
        The observed site to predict.
    observed, row_terms
        All observed sites and factors, and those of them whose first axis is the rows.
    row_latents
        The latent sites with a value for each row.
    rows_apart
        Whether some rows alone gave the same density as they do among all rows.
    is_net
        Whether it gets a net's defaults and diagnosis.
    sites
        Every site, in the program's order. None in a file from before sites had roles.
    order
        "apart" where a row reads no other, "series" where it reads only earlier ones, "coupled"
        where it reads later ones too, and "unknown" where the model runs on no other rows.
    has_statistics
        Whether it reads summaries of its rows, such as ``x.mean()``. `order` is with those held.
    groups
        The plates that ``groups=`` names.
    """

    target: str | None = None
    observed: tuple[str, ...] = ()
    row_terms: tuple[str, ...] = ()
    row_latents: tuple[str, ...] = ()
    rows_apart: bool = False
    is_net: bool = False
    sites: dict[str, SiteRole] | None = None
    order: Order = "unknown"
    has_statistics: bool = False
    groups: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> SiteRole:
        return (self.sites or {})[name]

    @property
    def names(self) -> set[str]:
        return set(self.sites or {})

    @property
    def has_loop(self) -> bool:
        """Whether other rows may bring other sites, as in a Python loop over them."""
        return any(self[name].axis is None for name in self.row_latents)

    def having(self, *roles: str) -> tuple[str, ...]:
        """The names of the sites with any of these roles."""
        return tuple(name for name, site in (self.sites or {}).items() if site.role in roles)

    def upstream(self, names: Iterable[str], through: Iterable[str]) -> set[str]:
        """The sites that these read, directly or by way of the sites in `through`."""
        found: set[str] = set()
        pending, through = list(names), set(through)
        while pending:
            site = self[pending.pop()]
            new = {*site.reads} - found
            found |= new
            pending += new & through
        return found

    @property
    def lagged(self) -> tuple[str, ...]:
        """The data that outcomes observe and that sites read too, as an autoregression does."""
        outcomes = [self[name] for name in self.having(OUTCOME)]
        readers = [self[name] for name in self.having(OUTCOME, *PER_ROW)]
        observed = {part for site in outcomes for part in site.observes}
        # A site may read one column of a matrix and observe another.
        in_series = self.order in ("series", "unknown")
        return tuple(sorted({p for site in readers for p in site.uses if in_series} & observed))
