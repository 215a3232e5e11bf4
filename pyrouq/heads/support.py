"""Which targets a head's distribution accepts, and how they may be standardised."""

from typing import Any

from torch import Tensor
from torch.distributions import constraints

from pyrouq.data.frames import as_frame, row_at
from pyrouq.data.target import Scaling
from pyrouq.errors import InputError
from pyrouq.runtime.handlers import elementwise


def scaling_for(support: Any) -> Scaling:
    """The most that maps the support onto itself."""
    base = elementwise(support)
    if base is constraints.real:
        return "affine"
    return "scale" if base is constraints.positive or base is constraints.nonnegative else "none"


def require_inside(support: Any, values: Tensor, y: Any, head: str) -> None:
    """Refuse the first row of `values` outside the support, naming it as `y` does."""
    words = {
        constraints.positive: "numbers above 0. Shift y, or use Heteroscedastic",
        constraints.nonnegative_integer: "counts: 0, 1, 2, ... For rates, pass the counts and "
        "offset=log(exposure)",
    }
    wanted = words.get(elementwise(support), f"values in {elementwise(support)}")
    require_rows(support.check(values), values, y, f"the {head} head needs {wanted}")


def require_rows(valid: Tensor, values: Tensor, y: Any, needs: str) -> None:
    """Refuse the first row that is not all `valid`."""
    valid = valid.reshape(len(values), -1).all(-1)
    if not valid.all():
        at = int(valid.int().argmin())
        where = row_at(as_frame(y, "y").index, at)
        raise InputError(f"y is {values[at].tolist()} in {where}, and {needs}.")
