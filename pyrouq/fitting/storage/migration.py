"""Brings what an earlier release wrote up to today's fields."""

from typing import Any

from pyrouq.data.batch import Batch


class OldBatch(Batch):
    """A batch that was saved with its extras packed into `x`, in a way that its model chose."""


def migrated(stored_as: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of one stored object, as its class takes them now."""
    if not isinstance(fields.get("batch"), OldBatch):
        return fields
    batch = Batch(*fields["batch"])
    x, extras = batch.x, {}
    match stored_as, x:
        case "bnn.BoundBNN", _ if batch.shared is not None:
            x, extras = None, {"row": x}
        case "bnn.BoundBNN", {"_features": features}:
            x, extras = x["x"], {"features": features}
        case "gp.SparseGP", (inputs, residuals) if len(fields["stack"]) > 1:
            x, extras = inputs, {"residuals": residuals}
        case "handwritten.Handwritten" | "handwritten.Grouped", (inputs, y):
            x, extras = inputs, {} if y is None else {"y": y}
    return fields | {"batch": batch._replace(x=x, extras=extras)}
