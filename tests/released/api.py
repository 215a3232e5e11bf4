"""The public names and signatures of the release, 70d8c46, and the script that lists them.

``PYTHONPATH=<a checkout of the release>:. python -P -m tests.released.api`` writes api.json.
"""

import argparse
import inspect
import json
import re
from dataclasses import fields, is_dataclass
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from unittest import mock

import pyrouq as uq
from pyrouq.cli import main
from tests.released import saved

RECORD = Path(__file__).with_name("api.json")

# One of each class that a user is handed and never builds, so its constructor is not public.
HANDED = {
    "Fit": lambda: saved.load("line"),
    "Prediction": saved.numbers,
    "Diagnosis": lambda: saved.load("line").diagnose(),
    "Stack": lambda: saved.load("stack"),
    "ConformalIntervals": lambda: saved.load("conformal"),
    "ConformalSets": lambda: saved.load("conformal-sets"),
    "Scale": lambda: saved.load("scale"),
    "Temperature": lambda: saved.load("temperature"),
    "Percentile": lambda: saved.load("percentile"),
}


@cache
def _handed(kind):
    return HANDED[kind]()


def find(name):
    """What "module:attribute.attribute" names. What only an instance has is None."""
    home, _, path = name.partition(":")
    if home == "pyrouq" and path.partition(".")[0] in HANDED and "." in path:
        home, _, path = path.partition(".")
    if home in HANDED and path in vars(_handed(home)) and not hasattr(type(_handed(home)), path):
        return None
    start = type(_handed(home)) if home in HANDED else import_module(home)

    def step(owner, attribute):
        is_field = is_dataclass(owner) and attribute in {field.name for field in fields(owner)}
        return None if is_field else getattr(owner, attribute)

    return reduce(step, path.split(".") if path else (), start)


def signature(value):
    """Such as "x y= * seed= **options", where "=" marks a default. None if it is not called."""
    is_builtin = inspect.isclass(value) and issubclass(value, Exception | dict)
    if is_builtin or not callable(value):
        return None
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...)
        for p in inspect.signature(value).parameters.values()
    ]
    return str(inspect.Signature(bare))[1:-1].replace("Ellipsis", "").replace(",", "")


def breaks(old, new):
    """How a call that fitted the signature `old` could fail under `new`."""
    if old is None or new is None:
        return [] if old == new else ["it has changed between a callable and a value"]
    (places, before), (new_places, after) = _parameters(old), _parameters(new)
    return (
        [f"the order is no longer {places}"] * (new_places[: len(places)] != places)
        + [f"{name} is gone" for name in before if name not in after]
        + [f"{name} is now required" for name in after if after[name] and not before.get(name)]
        + ["an argument can no longer be named"] * ("/" in new.split() and "/" not in old.split())
    )


def _parameters(text):
    """The positional names in order, and whether each name is required."""
    words = [re.sub(r"^(\*\*?)\w+", r"\1any=", word) for word in text.split() if word != "/"]
    end = next((i for i, word in enumerate(words) if word.startswith("*")), len(words))
    required = {word.rstrip("="): not word.endswith("=") for word in words if word != "*"}
    return [word.rstrip("=") for word in words[:end]], required


def commands():
    """Each command's signature, how each flag takes its value, and each of its choices."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = KeyError
        try:
            main([])
        except KeyError:
            return dict(_described(parse.call_args.args[0]))


def _described(parser):
    places, flags = [], []
    for action in parser._actions:
        default = "" if action.required else "="
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                yield from _described(command)
        elif not action.option_strings:
            places.append(action.dest + default)
        for flag in action.option_strings:
            flags.append(flag + default)
            repeats = isinstance(action, argparse._AppendAction)
            yield f"{parser.prog} {flag}", "" if action.nargs == 0 else "value" + " *more" * repeats
            yield from ((f"{parser.prog} {flag} {choice}", "") for choice in action.choices or ())
    yield parser.prog, " ".join([*places, "*", *flags])


def _members(kind, listed, prose):
    """Those that the reference lists, and those of a result that the prose or docstring shows."""
    names = {field.name for field in fields(kind) if field.repr} if is_dataclass(kind) else set()
    attributes = inspect.getdoc(kind).partition("Attributes\n----------\n")[2].split("\n\n")[0]
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"^\S.*", attributes, re.MULTILINE))))
    if kind in (uq.Fit, uq.Prediction):
        return {*listed, *(shown & names)}
    if not issubclass(kind, uq.Fit.__base__) or kind.__name__ in HANDED:
        own = {name for base in kind.__mro__ if "pyrouq" in base.__module__ for name in vars(base)}
        names |= own & {*shown, *re.findall(r"[.`]([a-z]\w*)", prose), "__call__"}
    return {*listed, *names}


def _public_names():
    root = Path(uq.__file__).parents[1]
    patterns = "README.md", "docs/**/*.md", "tutorials/**/*.py", "models/*.py"
    prose = "".join(page.read_text("utf-8") for pattern in patterns for page in root.glob(pattern))
    found = re.findall(r"::: pyrouq\.(\S+)\n +options:\n +members: \[(.*)\]", prose)
    listed = {find(f"pyrouq:{path}"): members.split(", ") for path, members in found}

    def walk(name):
        value = find(name)
        if value not in (uq.Fit, uq.Prediction) and name[:-1] not in HANDED:
            yield name
        prefix = name if name.endswith(":") else f"{name}."
        if inspect.ismodule(value):
            if value.__name__ == name.replace(":", ".").rstrip("."):
                prefix = f"{value.__name__}:"  # `from pyrouq.heads import ...` works too.
            for part in value.__all__:
                yield from walk(prefix + part)
        elif inspect.isclass(value) and not issubclass(value, Exception):
            yield from (prefix + part for part in _members(value, listed.get(value, ()), prose))

    for start in "pyrouq", "pyrouq.cli", *HANDED.keys() - uq.__all__:
        yield from walk(f"{start}:")
    errors = inspect.getmembers(find("pyrouq.errors:"), inspect.isclass)
    yield from (f"pyrouq.errors:{name}" for name, kind in errors if issubclass(kind, Exception))


if __name__ == "__main__":
    names = {name: signature(find(name)) for name in _public_names()}
    record = {"names": names, "commands": commands()}
    RECORD.write_text(json.dumps(record, indent=0, sort_keys=True) + "\n")
