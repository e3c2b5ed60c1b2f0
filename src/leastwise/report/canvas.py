"""Shared figure styling. Figures are created without pyplot, so they use no global state."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator
from numpy.typing import ArrayLike

from leastwise.formatting import escape_unprintable, format_compact_number
from leastwise.report.scenario import EffectCurve
from leastwise.sources.names import deduplicate_names

TEXT_COLOR, ACCENT_COLOR, WARNING_COLOR, MUTED_COLOR = "#1f2933", "#2563a8", "#c2410c", "#9aa5b1"
WIDTH, HEIGHT = 4.4, 3.2  # inches


def create_figure(x_label: str, y_label: str, height: float = HEIGHT) -> tuple[Figure, Axes]:
    figure = Figure((WIDTH, height), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(shorten_label(x_label), color=TEXT_COLOR, fontsize=9)
    axes.set_ylabel(shorten_label(y_label, 34), color=TEXT_COLOR, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(MUTED_COLOR)
    axes.tick_params(which="both", labelsize=8.5, colors=TEXT_COLOR, length=0)
    axes.grid(color="#eceff2", linewidth=0.8)
    axes.set_axisbelow(True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(_format_tick))
    return figure, axes


def shorten_label(text: str, max_length: int = 40) -> str:
    """Elide the middle of `text` to fit `max_length`, and escape $, which starts Matplotlib's mathtext."""
    text = escape_unprintable(text)
    if len(text) > max_length:
        text = f"{text[: max_length // 2 - 1]}…{text[-(max_length // 2) :]}"
    return text.replace("$", r"\$")


def shorten_labels(texts: Sequence[str], max_length: int) -> list[str]:
    """Shorten `texts` to unique labels. Labels that would collide keep the substring in which they differ."""
    texts_by_label: dict[str, list[str]] = {}
    for text in texts:
        texts_by_label.setdefault(shorten_label(text, max_length), []).append(text)
    label_by_text = {}
    for short_label, colliding_texts in texts_by_label.items():
        differing = (
            index for index, characters in enumerate(zip(*colliding_texts, strict=False)) if len(set(characters)) > 1
        )
        prefix_length = next(differing, min(map(len, colliding_texts)))
        start = max(prefix_length - max_length // 4, 0)
        for text in colliding_texts:
            label_by_text[text] = (
                short_label
                if len(colliding_texts) == 1
                else shorten_label(f"{text[: max_length // 4]}…{text[start : start + max_length // 2]}…")
            )
    return deduplicate_names(label_by_text[text] for text in texts)


def draw_points(axes: Axes, x: ArrayLike, y: ArrayLike) -> None:
    size, opacity = (9, 0.35) if np.size(x) > 300 else (18, 0.7)
    axes.scatter(x, y, s=size, color=ACCENT_COLOR, alpha=opacity, linewidths=0, rasterized=True)


def draw_intervals(axes: Axes, names: list[str], values: EffectCurve) -> None:
    positions = np.arange(len(names))
    axes.hlines(positions, values.lower, values.upper, color=ACCENT_COLOR, linewidth=1.5)
    axes.scatter(values.estimate, positions, s=20, color=ACCENT_COLOR, zorder=3)
    axes.set_yticks(positions, shorten_labels(names, 28))
    axes.set_ylim(-0.6, len(names) - 0.4 if names else 1)


def _format_tick(value: float, _: object) -> str:
    for size, suffix in ((1e9, "bn"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return format_compact_number(value / size, 9) + suffix
    return f"{value + 0.0:.9g}" if abs(value) > 1e-14 else "0"
