"""Random linear-Gaussian programs, each written twice: in Pyro, and as a list of Gaussian terms."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch

NEW = 3
"""The rows that follow the training rows."""


def kernel(t):
    return np.exp(-((t[:, None] - t) ** 2)) + 0.05 * np.eye(len(t))


class Term(NamedTuple):
    """`weight` × log Normal(form · (variables, 1) | 0, sd)."""

    site: str
    row: int | None
    form: np.ndarray
    sd: float
    weight: float = 1.0


@dataclass
class Program:
    """Which parts a program has, and how they are written, is drawn from its seed."""

    seed: int

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)
        n = self.n = int(rng.integers(4, 9))
        parts = ["group", "effect", "upstream", "mask", "scale", "belief", "point", "plates"]
        self.has = has = {part for part in parts if rng.random() < 0.5}
        has |= {part for part in ("state", "function", "term") if rng.random() < 0.22}
        linked = has & {"state", "function"}
        if "effect" in has and len(linked) < 2 and rng.random() < 0.6:
            has.add("input")
        # Sizes that equal the number of rows are what a guess from shapes gets wrong.
        self.slopes, self.levels = (int(rng.choice([size, n])) for size in (2, 3))
        self.effects = 1 + int(not linked and "upstream" not in has and rng.random() < 0.3)
        self.outputs, self.transposed = 1 + int(rng.random() < 0.3), rng.random() < 0.5
        self.shared_effect = "effect" in has and not linked and rng.random() < 0.5
        self.c, self.sd = rng.uniform(0.4, 1.2, 4) * rng.choice([-1, 1], 4), rng.uniform(0.5, 1, 4)
        self.scale = rng.choice([0.5, 3.0]) if "scale" in has else 1.0
        size = n + NEW
        self.x = {"t": rng.normal(size=size), "group": rng.integers(self.levels, size=size)}
        self.x["group"][:2] = 0, 1
        self.x |= {"w": rng.normal(size=size), "seen": rng.random(size) < 0.7}
        self.x["seen"][0] = True
        self.y = {"u": rng.normal(size=n), "y": rng.normal(size=(n, self.outputs))}
        self._write_terms()

    def rows(self, rows):
        return {name: values[rows] for name, values in self.x.items()}

    def __call__(self, x, y=None):
        has, c, sd, n = self.has, self.c.tolist(), self.sd.tolist(), len(x["t"])

        def normal(name, loc, scale, **sizes):
            if "plates" not in has:
                fn = dist.Normal(loc, scale).expand([*sizes.values()]).to_event(len(sizes))
                return pyro.sample(name, fn)
            with ExitStack() as stack:
                for i, (plate, size) in enumerate(sizes.items()):
                    stack.enter_context(pyro.plate(f"{name}_{plate}", size, dim=i - len(sizes)))
                return pyro.sample(name, dist.Normal(loc, scale))

        b = normal("b", 0.0, 1.0, slope=self.slopes)
        if "belief" in has:
            pyro.factor("belief", dist.Normal(0.5, 1.5).log_prob(b))
        mean = (x["t"][:, None] * torch.arange(self.slopes)).cos() @ b
        if "point" in has:
            mean = mean + pyro.param("point", torch.tensor(0.25))
        if "group" in has:
            mean = mean + normal("level", b[0], 0.8, group=self.levels)[x["group"]]
        if "state" in has:
            mean = mean + normal("step", 0.0, 0.5, time=n).cumsum(0)
        if "function" in has:
            gaps = x["t"][:, None] - x["t"]
            root = torch.linalg.cholesky((-(gaps**2)).exp() + 0.05 * torch.eye(n))
            mean = mean + root @ normal("z", 0.0, 1.0, row=n)
        effect = torch.zeros(n)
        if "effect" in has:
            effect = normal("effect", b[1], sd[0], part=self.effects, row=n).sum(0)
        with pyro.plate("row", n):
            if "input" in has:
                pyro.sample("w", dist.Normal(effect + b[0], sd[1]).mask(x["seen"]), obs=x["w"])
            if "upstream" in has:
                loc = b[1] * x["t"] + self.shared_effect * c[1] * effect
                mean = mean + c[2] * pyro.sample("u", dist.Normal(loc, sd[2]), obs=y and y["u"])
        mean = pyro.deterministic("mean", mean + c[0] * effect)
        loc, value = mean[:, None] * torch.arange(1, self.outputs + 1), y and y["y"]
        seen = x["seen"][:, None] | ("mask" not in has)
        if self.transposed:
            loc, value, seen = loc.T, None if value is None else value.T, seen.T
        with (
            pyro.plate("rows", n, dim=-2 + self.transposed),
            pyro.plate("output", self.outputs, dim=-1 - self.transposed),
            pyro.poutine.mask(mask=seen),
            pyro.poutine.scale(scale=float(self.scale)),
        ):
            pyro.sample("y", dist.Normal(loc, sd[3]), obs=value)
            if "term" in has and y is not None:
                pyro.factor("term", dist.Normal(0.5 * loc, 2.0).log_prob(value))

    @property
    def roles(self):
        roles = {"b": "parameter", "mean": "derived", "y": "outcome"}
        optional = {
            "belief": ("belief", "prior term"),
            "point": ("point", "point"),
            "group": ("level", "group effect"),
            "state": ("step", "state"),
            "function": ("z", "function"),
            "effect": ("effect", "row effect"),
            "input": ("w", "input"),
            "upstream": ("u", "outcome"),
            "term": ("term", "likelihood term"),
        }
        return roles | dict(site for part, site in optional.items() if part in self.has)

    # The same program over the training rows and the new ones, with no Pyro in it.

    def _write_terms(self):
        size, x, c, sd, roles = self.n + NEW, self.x, self.c, self.sd, self.roles
        shapes = {"b": (self.slopes,), "level": (self.levels,), "effect": (self.effects, size)}
        shapes |= dict.fromkeys(["step", "z", "w", "u"], (size,)) | {"y": (self.outputs, size)}
        self.places, self.size = {}, 0
        for name in (name for name in shapes if name in roles):
            self.places[name] = self.size + np.arange(np.prod(shapes[name])).reshape(shapes[name])
            self.size += self.places[name].size
        eye = np.eye(self.size + 1)
        one, v = eye[-1], {name: eye[places] for name, places in self.places.items()}
        self.terms = [Term("b", None, form, 1.0) for form in v["b"]]

        def add(site, forms, sd, weights=1.0, per_row=True):
            for i, (form, weight) in enumerate(
                zip(forms, weights * np.ones(len(forms)), strict=True)
            ):
                self.terms.append(Term(site, i if per_row else None, form, sd, weight))

        mean = np.cos(x["t"][:, None] * np.arange(self.slopes)) @ v["b"]
        mean = mean + 0.25 * one * ("point" in roles)
        if "belief" in roles:
            add("belief", v["b"] - 0.5 * one, 1.5, per_row=False)
        if "level" in roles:
            add("level", v["level"] - v["b"][0], 0.8, per_row=False)
            mean = mean + v["level"][x["group"]]
        if "step" in roles:
            add("step", v["step"], 0.5)
            mean = mean + v["step"].cumsum(0)
        if "z" in roles:
            add("z", v["z"], 1.0)
            mean = mean + np.linalg.cholesky(kernel(x["t"])) @ v["z"]
        for part in v.get("effect", ()):
            add("effect", part - v["b"][1], sd[0])
        effect = v["effect"].sum(0) if "effect" in roles else 0
        if "w" in roles:
            add("w", v["w"] - effect - v["b"][0], sd[1], x["seen"])
        if "u" in roles:
            add(
                "u",
                v["u"] - x["t"][:, None] * v["b"][1] - self.shared_effect * c[1] * effect,
                sd[2],
            )
            mean = mean + c[2] * v["u"]
        self.mean = mean + c[0] * effect
        weights = self.scale * (x["seen"] | ("mask" not in self.has))
        for k, y in enumerate(v["y"], 1):
            add("y", y - k * self.mean, sd[3], weights)
            if "term" in roles:
                add("term", y - 0.5 * k * self.mean, 2.0, weights)

    def at(self, name, rows):
        """The places of a site's variables: at these rows, if it has a value for each."""
        return self.places[name] if name in ("b", "level") else self.places[name][..., rows]

    def data(self):
        """``(variables, 1)``, with the observed values in their places."""
        values = np.r_[np.zeros(self.size), 1]
        for name, value in {"w": self.x["w"], "u": self.y["u"], "y": self.y["y"].T}.items():
            if name in self.places:
                values[self.at(name, slice(value.shape[-1]))] = value
        return values


def log_density(terms, values):
    """``(draw,)``, for values ``(draw, variable)``."""
    each = (
        t.weight * (((values @ t.form) / t.sd) ** 2 + np.log(2 * np.pi * t.sd**2)) for t in terms
    )
    return -sum(each, np.zeros(len(values))) / 2


def conditional(terms, free, values):
    """The values with the `free` ones at their mean, and the covariance of those."""
    forms = np.stack([term.form * term.weight**0.5 / term.sd for term in terms])
    values, own = values.copy(), forms[:, free]
    values[:, free] = 0
    covariance = np.linalg.inv(own.T @ own)
    values[:, free] = -values @ forms.T @ own @ covariance
    return values, covariance


def log_integral(terms, free, values):
    if not len(free):
        return log_density(terms, values)
    mode, covariance = conditional(terms, free, values)
    return log_density(terms, mode) + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
