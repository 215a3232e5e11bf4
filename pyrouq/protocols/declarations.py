"""What a bound model says about itself, so that nothing above it need ask what kind it is."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.protocols.component import Component
from pyrouq.protocols.layers import DropoutLayer, Layer
from pyrouq.protocols.sites import ROW, Draw
from pyrouq.runtime import handlers


class Declarations:
    """The defaults suit a statistical model with one mode and independent rows."""

    # Its sites and rows.

    @property
    def target_site(self) -> str | None:
        """The observed site to predict."""
        return "y"

    @property
    def independent_rows(self) -> bool:
        """Whether the log density is a prior plus one term a row, so rows can be taken apart."""
        return True

    @property
    def predicts_rows_apart(self) -> bool:
        """Whether a new row's prediction is free of the other new rows, so chunks can be used."""
        return self.independent_rows

    @property
    def identifiable(self) -> bool:
        """False for nets: their sites have many equal modes, and only their outputs converge."""
        return True

    @property
    def not_a_likelihood(self) -> str | None:
        """Why the row terms are a training loss and no likelihood, where that is so."""
        return None

    @property
    def beyond_outputs(self) -> str | None:
        """Why `outputs`, `component` and the weights do not give the whole likelihood, if so."""
        return None

    def is_row_term(self, site: handlers.Message) -> bool:
        """Whether an observed site has one log density for each row."""
        return any(frame.name == ROW for frame in site["cond_indep_stack"])

    # For methods.

    def start(self) -> dict[str, Tensor]:
        """Random starting values for latent sites, where the model knows good ones."""
        return {}

    def guide(self) -> Callable[[Batch], Any] | None:
        """A new guide for `program`, where the model has one that beats the general ones."""
        return None

    def preferred_method(self) -> str | None:
        """The name of the method that ``method="auto"`` should take, if not the general rule's."""
        return None

    def svi_defaults(self) -> dict[str, Any]:
        """Values for the settings of SVI that the user left open."""
        return {}

    @property
    def doubts_at_mode(self) -> list[str]:
        """What is wrong with a fit that stops at a mode, each with what to try."""
        return []

    @property
    def multiplications(self) -> int:
        """Those in one row's outputs, where there are more of them than unknowns."""
        return 0

    def layers(self) -> tuple[Layer, ...]:
        """A net's linear and convolutional layers, for methods that use their structure."""
        return ()

    def dropouts(self) -> tuple[DropoutLayer, ...]:
        """A net's own dropout layers."""
        return ()

    @property
    def pretrained(self) -> bool:
        """Whether `start` is already the mode, and must not be trained further."""
        return False

    # For prediction and export.

    def rows_at_once(self, n_draws: int) -> int | None:
        """The rows to predict in one chunk, where each chunk has a large cost of its own."""
        return None

    def check_prediction(self) -> None:
        """Refuse, or warn, where predictions for new rows would not be what the user expects."""
        return None

    def left_out(self, draws: Draw) -> Component | None:
        """Each training row's distribution given the others, where the rows are coupled."""
        return None

    def jointly(self, batch: Batch) -> Batch | None:
        """Where a draw leaves variance of its own, the rows marked to get one whole function."""
        return None

    def own_correlation(self, draw: Draw, batch: Batch) -> Callable[[int], Tensor] | None:
        """For the variance that one draw leaves: from a row to its correlation with each row."""
        return None

    @property
    def exports_function(self) -> bool:
        """Whether ArviZ gets ``f_mean``, each draw's mean at the training rows."""
        return True

    def coords(self) -> dict[str, Any]:
        """Labels for plates."""
        return {}
