"""How an answer is marked: `check`, and the tests that the exercises are made of."""

import inspect

import numpy as np
import pyro
import torch

import pyrouq as uq

EXERCISES = {}


class Wrong(Exception):
    """What is wrong with an answer."""


class Blank(Exception):
    """The answer is still `...`, or a function that returns nothing."""


def check(number, **answer):
    """Print whether this answer to the exercise is right, and if not, what is wrong with it."""
    if number not in EXERCISES:
        raise ValueError(f"There is no exercise {number!r}. Name one by a string, such as '1.2'.")
    parts = list(inspect.signature(EXERCISES[number]).parameters)
    try:
        need(set(answer) == set(parts), f"Give {', '.join(f'{part}=' for part in parts)}.")
        with torch.random.fork_rng():
            torch.manual_seed(0)
            EXERCISES[number](**{part: given(value) for part, value in answer.items()})
        verdict = "right."
    except Blank:
        verdict = "no answer yet."
    except Wrong as hint:
        verdict = f"not yet. {hint}"
    print(f"Exercise {number}: {verdict}")


def exercise(number):
    return lambda marker: EXERCISES.setdefault(number, marker)


def need(holds, hint):
    if not holds:
        raise Wrong(hint)


def given(value):
    if value is ... or value is None or (type(value) is list and any(v is ... for v in value)):
        raise Blank
    return value


def numbers(value, *shape):
    """The value as an array of floats of this shape, in which -1 is any length."""
    hint = f"Give numbers in the shape {shape}.".replace("-1", "n") if shape else "Give one number."
    try:
        array = np.asarray(_detached(given(value)), float)
    except (TypeError, ValueError):
        raise Wrong(f"{hint} I got a {type(value).__name__}.") from None
    array = array if array.ndim == len(shape) else array.squeeze()
    fits = array.ndim == len(shape) and all(
        wanted in (-1, size) for wanted, size in zip(shape, array.shape, strict=True)
    )
    need(fits, f"{hint} I got the shape {np.shape(value)}.")
    need(not np.isnan(array).any(), "It holds NaN.")
    return array


def _detached(value):
    if isinstance(value, list | tuple):
        return [_detached(part) for part in value]
    return value.detach().numpy() if torch.is_tensor(value) else value


def called(function, *arguments):
    """What the student's function returns, for NumPy's arrays or else for torch's.

    Its own errors come through, with their traceback.
    """
    need(callable(function), "Give the function itself, and do not call it.")
    try:
        value = function(*arguments)
    except (TypeError, AttributeError) as error:
        try:
            value = function(*(torch.tensor(np.asarray(one)) for one in arguments))
        except Exception:
            raise error from None
    return given(value)


def equal(value, right, hint, slips=(), within=0.01):
    """The value is `right`. `slips` pairs the values that common mistakes give with their hints."""
    value = numbers(value, *np.shape(right))
    if not np.allclose(value, right, within):
        for slip, why in slips:
            need(not np.allclose(value, slip, within), why)
        raise Wrong(hint)


def prediction(pred, rows):
    need(isinstance(pred, uq.Prediction), "Give a Prediction, as `fit.predict(...)` returns.")
    need(len(pred) == rows, f"Your prediction has {len(pred)} rows, and should have {rows}.")
    return pred


def sites(model, *arguments):
    """The sample sites of one run of a Pyro model, by name."""
    need(callable(model), "Give the model's function itself, and not its fit.")
    nodes = pyro.poutine.trace(model).get_trace(*arguments).nodes
    found = {
        name: site
        for name, site in nodes.items()
        if site["type"] == "sample" and not pyro.poutine.util.site_is_subsample(site)
    }
    return given(found or None)


def site(found, name):
    need(name in found, f"Keep a site named {name!r}. Yours are {', '.join(found)}.")
    return found[name]
