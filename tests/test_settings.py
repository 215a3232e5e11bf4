"""Every setting is checked when it is made."""

import inspect
import re
from dataclasses import MISSING, fields, is_dataclass

import pytest

import pyrouq as uq
from pyrouq.core.storable import Storable


def settings():
    for module in (uq, uq.heads, uq.priors, uq.kernels, uq.means, uq.guides):
        for kind in (getattr(module, name) for name in module.__all__):
            if inspect.isclass(kind) and issubclass(kind, Storable) and is_dataclass(kind):
                own = [field for field in fields(kind) if field.init]
                needs = any(f.default is MISSING and f.default_factory is MISSING for f in own)
                if not (needs or inspect.isabstract(kind)):
                    yield from ((kind, field) for field in own if field.name in offered(kind))


def offered(kind):
    """The words of its docstrings, less the fields that are filled in at binding."""
    told = " ".join((parent.__doc__ or "").partition("Attributes")[0] for parent in kind.__mro__)
    return set(re.findall(r"\w+", told)) - {"target", "spread", "base", "of_log", "knee"}


@pytest.mark.parametrize(
    ("kind", "field"), list(settings()), ids=lambda v: getattr(v, "__name__", None) or v.name
)
def test_nonsense_is_refused_at_once(kind, field):
    optional = field.default is None or "None" in str(field.type)
    for value in [float("nan"), object(), *[None] * (not optional)]:
        with pytest.raises(uq.InputError):
            kind(**{field.name: value})
