"""The mark on objects that may be written to a file."""

from typing import Any, ClassVar


class Storable:
    """A dataclass that is saved as a fixed name and the values of its fields.

    ``class Gaussian(Head, stored_as="heads.Gaussian")`` registers the name, and a file can name
    no other class. The name and the fields are part of the file format, wherever the class lives
    and whatever it is called: a new field needs a default, and one that is renamed keeps its old
    name in ``field(metadata={"stored_as": ...})``.
    """

    registry: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls, stored_as: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if stored_as is not None:
            Storable.registry[stored_as] = cls
