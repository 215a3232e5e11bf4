"""What a user can say about a file, where the file itself does not."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """Each is found from the file when it is None. The names are those of the command's flags."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    dates: str | None = None
    na: str | None = None
    sheet: str | None = None
    header: int | None = None
    keep_case: bool = False
    categorical: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
