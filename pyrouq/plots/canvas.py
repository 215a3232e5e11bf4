"""Axes, colours and text that all plots share. Nothing here touches global style."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
)
GREY, BAND = "#555555", "#DDDDDD"
MOST_ROWS = 18
_SERIES = ((BLUE, "o"), (ORANGE, "s"), (GREEN, "^"), (PURPLE, "D"), (RED, "v"), (SKY, "P"))


def axes(ax: Axes | None, rows: int = 0) -> Axes:
    """The user's axes, or new ones, tall enough for this many labelled rows."""
    if ax is not None:
        return ax
    from matplotlib import pyplot as plt

    height = max(2.6, 1.5 + 0.28 * rows) if rows else 4.0
    return plt.subplots(figsize=(6.0, height), layout="constrained")[1]


def some_of(shown: int, total: int, what: str) -> str:
    """For a subtitle, where a plot leaves some out."""
    return f"{shown:,} of {total:,} {what} shown" if shown < total else ""


def literal(text: Any, most: int = 48) -> str:
    """A name from the data, kept as text: matplotlib would read $...$ as maths."""
    shown = " ".join(str(text).split())
    shown = shown if len(shown) <= most else shown[: most - 1] + "…"
    return shown.replace("$", r"\$")


def series(ax: Axes, label: Any, default: str) -> tuple[dict[str, Any], bool]:
    """The style of the next curve on these axes, and whether it is their first."""
    n = sum(line.get_gid() == "series" for line in ax.lines)
    colour, marker = _SERIES[n % len(_SERIES)]
    # A legend leaves out labels that start with an underscore.
    name = literal(default if label is None else label)
    name = " " * name.startswith("_") + name
    return {"color": colour, "marker": marker, "ms": 4, "label": name, "gid": "series"}, not n


def name_rows(ax: Axes, names: Any) -> None:
    ax.set_yticks(range(len(names)), [literal(name) for name in names])
    ax.set_ylim(len(names) - 0.5, -0.5)


def finish(
    ax: Axes, title: str, xlabel: str, ylabel: str = "", below: bool = False, subtitle: str = ""
) -> Axes:
    """Label the axes. The legend goes `below` them where it would hide the data."""
    ax.set(title=f"{title}\n{subtitle}" if subtitle else title, xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    if isinstance(dates := ax.xaxis.get_major_locator(), AutoDateLocator):
        ax.xaxis.set_major_formatter(ConciseDateFormatter(dates))  # Whole dates would overlap.
    if ax.get_legend_handles_labels()[1]:
        if below:
            from matplotlib.transforms import ScaledTranslation

            under = ax.transAxes + ScaledTranslation(0, -0.5, ax.figure.dpi_scale_trans)
            place: dict[str, Any] = {
                "loc": "upper center",
                "bbox_to_anchor": (0.5, 0),
                "bbox_transform": under,
            }
            ax.legend(fontsize="small", frameon=False, ncols=2, **place)
        else:
            ax.legend(fontsize="small", framealpha=0.85, edgecolor="none")
    return ax
