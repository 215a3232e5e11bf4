"""Which technique? A guide after Table 1 of Del Corso et al. (2025)."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from textwrap import fill, indent
from typing import Literal, NamedTuple

from pyrouq.core.settings import check_choice, check_count


class _Needs(NamedTuple):
    classes: bool
    rows: int
    retrain: bool
    want: str


@dataclass(frozen=True)
class Choice:
    """A technique, why it suits, what it costs, and code for it."""

    name: str
    reason: str
    drawback: str
    snippet: str


class Advice(tuple[Choice, ...]):
    """Choices, best first."""

    def __repr__(self) -> str:
        return "\n\n".join(
            f"{rank}. {c.name}\n"
            + indent(f"{fill(c.reason, 90)}\n{fill('But: ' + c.drawback, 90)}\n\n", "   ")
            + indent(c.snippet, "       ")
            for rank, c in enumerate(self, 1)
        )

    def _repr_html_(self) -> str:
        items = (
            f"<li><strong>{escape(c.name)}.</strong> {escape(c.reason)} <em>But:</em> "
            f"{escape(c.drawback)}<pre>{escape(c.snippet)}</pre></li>"
            for c in self
        )
        return f"<ol>{''.join(items)}</ol>"


def advise(
    task: Literal["regression", "classification"],
    rows: int,
    *,
    retrain: bool = True,
    want: Literal["both", "aleatoric", "epistemic", "guarantee"] = "both",
) -> Advice:
    """Rank the techniques that suit a problem, each with its reasons and a snippet.

    This is a starting point, by rule of thumb: settle the matter with `uq.compare`. Snippets use
    training rows ``x, y``, held-out rows ``x_held, y_held``, new rows ``x_new`` and, where the net
    cannot be retrained, that ``net``.

    Parameters
    ----------
    rows
        How many training rows there are.
    retrain
        False where a trained net must be used as it is.
    want
        Noise ("aleatoric"), ignorance ("epistemic"), "both" apart, or a coverage "guarantee".

    Examples
    --------
    >>> advise("classification", 50_000, retrain=False, want="epistemic")[0].name
    'Laplace approximation on the last layer'
    """
    needs = _Needs(
        check_choice(task, "task", ("regression", "classification")) == "classification",
        check_count(rows, "rows"),
        check_choice(retrain, "retrain", (True, False)),
        check_choice(want, "want", ("both", "aleatoric", "epistemic", "guarantee")),
    )
    candidates = _new_models if needs.retrain else _trained_nets
    ranked = [c for rank, c in sorted(candidates(needs), key=lambda pair: pair[0])]
    if needs.want == "guarantee":
        ranked.insert(0, _conformal(needs, ranked[0]))
    return Advice(ranked[:4])


def _fitting(model: str, method: str, *more: str) -> str:
    lines = [f'fit = uq.fit({model}, x, y, method="{method}", seed=0)', *more]
    return "\n".join([*lines, "pred = fit.predict(x_new)"])


def _new_models(needs: _Needs) -> Iterator[tuple[float, Choice]]:
    head = f"head=uq.heads.{'Categorical' if needs.classes else 'Heteroscedastic'}()"
    net = f"uq.BNN({head})"
    gp = f"uq.GP({head}, inducing=100)" if needs.classes else "uq.GP()"
    small, large = needs.rows <= 500, needs.rows > 30_000
    if needs.want == "aleatoric":
        yield (
            2.5 if small else 0,
            Choice(
                "A net with a distribution as its output",
                "It learns the noise in each row with one fit, and predicts in one pass.",
                "It has no epistemic part, so it is overconfident with few rows or far from them.",
                _fitting(net, "map"),
            ),
        )
    if needs.rows <= 5000:
        yield (
            1 if small and needs.want != "aleatoric" else 3,
            Choice(
                "Gaussian process",
                "It is dependable on few rows, and its uncertainty grows away from them.",
                "It depends on its kernel, and weakens with many inputs.",
                _fitting(gp, "auto"),
            ),
        )
    yield (
        3 if large else 2,
        Choice(
            "Bayesian net, sampled",
            "Chains from several modes come nearest to the posterior, and give both parts.",
            "It is the slowest to fit, and depends on the prior.",
            _fitting(net, "sghmc" if large else "mclmc"),
        ),
    )
    yield (
        1 if large else 4,
        Choice(
            "Deep ensemble",
            "Independent fits disagree where data are few. They scale well, and run in parallel.",
            "Time and memory grow with the members, and they are not posterior draws.",
            _fitting(net, "ensemble"),
        ),
    )
    yield (
        2 if large else 5,
        Choice(
            "Laplace approximation",
            "It adds an epistemic part to one ordinary fit, at little extra cost.",
            "It sees one mode only.",
            _fitting(net, "laplace"),
        ),
    )
    yield (
        6,
        Choice(
            "Variational inference",
            "It trains on minibatches, so its cost hardly grows with the rows.",
            "It tends to understate the epistemic part.",
            _fitting(net, "svi"),
        ),
    )


def _trained_nets(needs: _Needs) -> Iterator[tuple[float, Choice]]:
    head = f"net, head=uq.heads.{'Categorical' if needs.classes else 'Gaussian'}(), pretrained=True"
    net = f"uq.BNN({head})"
    yield (
        1,
        Choice(
            "Laplace approximation on the last layer",
            "It leaves the net's weights as they are, and adds an epistemic part from one pass.",
            "It misses ignorance in the earlier layers.",
            _fitting(f'uq.BNN({head}, stochastic="last")', "laplace"),
        ),
    )
    rescale = "uq.recalibrate(fit.predict(x_held), y_held)"
    yield (
        0 if needs.want == "aleatoric" else 4,
        Choice(
            "Temperature scaling" if needs.classes else "One noise level, rescaled",
            "One number, learnt on held-out rows, corrects the net's overall confidence.",
            "It has no epistemic part, so it cannot flag unfamiliar rows.",
            f"{_fitting(net, 'map')}\npred = {rescale}(pred)",
        ),
    )
    yield (
        2,
        Choice(
            "Monte Carlo dropout",
            "It only needs the net's dropout left on while it predicts.",
            "It suits only a net that was trained with dropout, and its spread needs calibrating.",
            _fitting(net, "dropout"),
        ),
    )
    if needs.classes:
        trust = "uq.posthoc.trust_score(x, y, features=uq.posthoc.layer_features(net))"
        yield (
            3,
            Choice(
                "Trust Score",
                "It flags predictions that the nearest training rows disagree with.",
                "It is a ranking, not a probability, and weakens with many features.",
                f"{_fitting(net, 'map')}\ntrust = {trust}(pred, x_new)",
            ),
        )


def _conformal(needs: _Needs, base: Choice) -> Choice:
    result = "sets" if needs.classes else "lower, upper"
    return Choice(
        "Conformal prediction",
        "Its coverage is guaranteed for any model, if new rows are like the held-out ones.",
        "The guarantee is an average over rows, and it does not split the uncertainty.",
        f"{base.snippet}\n{result} = uq.conformalize(fit.predict(x_held), y_held, 0.9)(pred)",
    )
