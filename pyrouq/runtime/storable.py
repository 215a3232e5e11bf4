"""The mark on objects that may be written to a file."""

from typing import Any, ClassVar


class Storable:
    """A dataclass that is saved as its class name and the values of its fields.

    Only pyrouq's own classes are registered, so a file can name nothing else. A class name and
    its field names are part of the file format: new fields need defaults.
    """

    registry: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("pyrouq."):
            # The subpackage, or `stored_in`, tells kernels.Linear from means.Linear.
            family = getattr(cls, "stored_in", cls.__module__.split(".")[1])
            Storable.registry[f"{family}.{cls.__name__}"] = cls
