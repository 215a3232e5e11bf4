"""What ``--model`` names: a packaged model, or a Python file."""

import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import pandas as pd

import pyrouq as uq
from pyrouq.data.schema import Field, Schema
from pyrouq.errors import InputError

PACKAGED: dict[str, Callable[[Any], Any]] = {
    "bnn": lambda head: uq.BNN(head=head),
    "linear": lambda head: uq.BNN(head=head, hidden=()),
    "gp": lambda head: uq.GP(head=head),
    "stacked-gp": lambda head: uq.StackedGP(head=head),
}


@dataclass(frozen=True)
class Recipe:
    """A model, and what else its file defines."""

    model: Any
    guide: Callable[..., Any] | None = None
    prepare: Callable[[pd.DataFrame], Any] | None = None

    def inputs(self, table: pd.DataFrame) -> Any:
        """The model's x, from a table without its target."""
        try:
            return table if self.prepare is None else self.prepare(table.copy())
        except Exception as error:
            raise InputError(f"prepare(table) raised {_describe(error)}") from error

    def method(self, name: str) -> Any:
        """A file's guide serves SVI, which is then the default."""
        guide = self.guide
        return uq.SVI(lambda model: guide) if guide and name in ("auto", "svi") else name


def recipe(name_or_file: str, head: str | None = None) -> Recipe:
    name = name_or_file.lower().replace("_", "-")
    if name in PACKAGED:
        return Recipe(PACKAGED[name](None if head is None else _head(head)))
    path = Path(name_or_file).expanduser()
    if path.suffix != ".py" or not path.is_file():
        raise InputError(
            f"--model {name_or_file}: give {', '.join(PACKAGED)}, or a .py file that exists."
        )
    if head is not None:
        raise InputError(f"--head is for packaged models. Set the likelihood in {path}.")
    defined = _run(path)
    if not callable(defined.get("model")):
        raise InputError(
            f"{path} must define `model`: a Pyro function, or a model such as uq.BNN()."
        )
    return Recipe(defined["model"], defined.get("guide"), defined.get("prepare"))


def used_columns(bound: Any) -> list[str]:
    """The columns that a bound model reads, where it knows them."""
    encoder = getattr(bound, "encoder", None)
    names = [c.name for c in encoder.columns] if encoder else list(bound.arguments.columns)
    return names + [name for name in _group_levels(bound) if names and name not in names]


def file_schema(bound: Any) -> Schema:
    """What to read a file of new rows by. A fit with no schema still knows its labels."""
    if bound.schema.source is not None:
        return bound.schema.source
    encoded = getattr(getattr(bound, "encoder", None), "columns", ())
    levels = {c.name: c.levels for c in encoded} | _group_levels(bound)
    labelled = {
        name: Field(name, "category", labels=texts)
        for name, known in levels.items()
        if (texts := tuple(level for level in known if isinstance(level, str)))
    }
    return Schema(tuple((labelled | {str(f.label): f for f in bound.schema.fields}).values()))


def _group_levels(bound: Any) -> dict[str, Any]:
    from pyrouq.protocols.abilities import group_levels  # It needs torch.

    return dict(group_levels(bound))


def _head(name: str) -> Any:
    from pyrouq.heads import Head

    kinds = {n.lower(): getattr(uq.heads, n) for n in uq.heads.__all__}
    heads: dict[str, Any] = {
        n: kind
        for n, kind in kinds.items()
        if isinstance(kind, type) and issubclass(kind, Head) and not inspect.isabstract(kind)
        if all(p.default is not p.empty for p in inspect.signature(kind).parameters.values())
    }
    for inner in ("poisson", "negativebinomial", "binomial", "gamma", "lognormal", "proportions"):
        heads[f"zeroinflated{inner}"] = partial(uq.heads.ZeroInflated, heads[inner]())
    if (key := name.lower().replace("-", "").replace("_", "")) not in heads:
        raise InputError(f"--head {name}: choose one of {', '.join(heads)}.")
    return heads[key]()


def _run(path: Path) -> dict[str, Any]:
    """Run the file as a module, which may import its neighbours as a script can."""
    spec = spec_from_file_location("pyrouq_model_file", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{path} raised {_describe(error)}") from error
    return vars(module)


def _describe(error: Exception) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_globals["__name__"] == "pyrouq_model_file"]
    return f"{type(error).__name__}{f' on line {lines[-1]}' if lines else ''}: {error}"
