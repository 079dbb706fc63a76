"""Charts as SVG text, for a file of their own or inline in a page, in light or dark mode.

matplotlib takes a second to import, so it is imported only when a chart is drawn.
"""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, Literal

from .load.summary import rounded

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Points = Sequence[tuple[float, float]]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ["#2b83c6", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#8c8c8c", "#b5a800"]
_PAPER, _INK, _FAINT, _GRID = "#ffffff", "#1f2328", "#59636e", "#e2e6ea"
_DARK_MODE = {_PAPER: "#151b23", _INK: "#e6edf3", _FAINT: "#9ea7b3", _GRID: "#2f3742"}
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # text stays text
    "text.parse_math": False,  # a `$` in a name is not a formula
    "text.color": _INK,
    "font.size": 11,
    "axes.labelcolor": _FAINT,
    "axes.facecolor": "none",
    "axes.axisbelow": True,
    "grid.color": _GRID,
}
_CHARACTER_WIDTH, _LEGEND_ROW_HEIGHT, _PLOT_HEIGHT = 7, 17, 190  # in points


def bar_chart(
    title: str,
    groups: Sequence[str],
    series: Mapping[str, Sequence[float | None]],
    *,
    unit: str = "",
    width: int = 540,
) -> str:
    """Draws a bar in each group for each series that has a value. `\\n` breaks a group's label."""
    with _new_axes(title, unit, list(series), width) as axes:
        group_width, tooltips = (width - 90) / len(groups), []
        step = min(56 / group_width, 0.8 / len(series))
        for index, (name, values) in enumerate(series.items()):
            for group, value in enumerate(values):
                if value is not None:
                    x, label = group + (index + 0.5 - len(series) / 2) * step, rounded(value)
                    bar = axes.bar(x, value, 0.95 * step, color=f"C{index}", gid="bar")
                    tooltips.append(f"{name}: {label}")
                    if step * group_width >= 0.8 * _CHARACTER_WIDTH * len(label):
                        axes.bar_label(bar, [label], padding=2)
        axes.set_xticks(range(len(groups)), groups)
        axes.set(xlim=(-0.5, len(groups) - 0.5), ymargin=0.1, ylim=(0, None))
        axes.grid(axis="y")
        return _to_svg(axes, title, iter(tooltips))


def xy_chart(
    title: str,
    series: Mapping[str, Points],
    *,
    x_label: str,
    unit: str,
    marks: Literal["lines", "dots", "both"] = "lines",
    is_log_x: bool = False,
    x_limit: float | None = None,
    y_limit: float | None = None,
) -> str:
    """Draws each series' points, and each limit as a dashed line."""
    # A log axis covers at most five decades. Smaller values, such as 0, are drawn at its start.
    largest_x = max((x for points in series.values() for x, _ in points), default=0) or 1
    smallest_x = largest_x / 1e5 if is_log_x else 0
    with _new_axes(title, unit, list(series), 540) as axes:
        for points in series.values():
            xs, ys = [max(x, smallest_x) for x, _ in points], [y for _, y in points]
            lengths = {"lines": "-", "dots": "o", "both": "o-"}[marks]
            axes.plot(xs, ys, lengths, markersize=6 if len(xs) < 100 else 2.5, gid="series")
        for limit, draw in ((x_limit, axes.axvline), (y_limit, axes.axhline)):
            if limit:
                draw(limit, color=_INK, linestyle="--", linewidth=1)
        if is_log_x:
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            axes.locator_params("x", subs=(1, 2, 5) if high / low < 100 else (1,), numticks=12)
            axes.minorticks_off()
        axes.update_datalim([(0, 0)], updatex=not is_log_x)
        axes.set(xlabel=x_label, xlim=(None if is_log_x else 0, None), ylim=(0, None))
        axes.xaxis.set_major_formatter(_tick_label)
        axes.grid()
        return _to_svg(axes, title, iter(()))


@contextlib.contextmanager
def _new_axes(title: str, unit: str, names: list[str], width: int) -> Iterator["Axes"]:
    """Yields empty axes under a title and a legend. Without pyplot, no GUI backend is loaded."""
    from matplotlib import figure, patches, rcsetup, style

    styles = ["default", _STYLE, {"axes.prop_cycle": rcsetup.cycler(color=_COLOURS)}]
    with style.context(styles), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the reader's fonts draw the text, not ours
        entry_width = 45 + _CHARACTER_WIDTH * max(map(len, names), default=0)
        num_columns = max(1, width // entry_width)
        num_rows = math.ceil(len(names) / num_columns) if len(names) > 1 else 0
        height = 60 + num_rows * _LEGEND_ROW_HEIGHT + _PLOT_HEIGHT + 48
        page = figure.Figure((width / 72, height / 72))
        page.text(16 / width, 1 - 26 / height, title, size=13, weight="bold")
        page.text(16 / width, 1 - 44 / height, unit, color=_FAINT)
        if num_rows:
            keys = [patches.Patch(color=f"C{index}") for index in range(len(names))]
            corner = (12 / width, (48 + _PLOT_HEIGHT + 8) / height)
            page.legend(keys, names, loc=corner, ncols=num_columns, frameon=False, handlelength=1)
        axes = page.add_axes((62 / width, 48 / height, 1 - 90 / width, _PLOT_HEIGHT / height))
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0, pad=6, labelcolor=_FAINT)
        axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
        axes.yaxis.set_major_formatter(_tick_label)
        yield axes


def _tick_label(value: float, position: float) -> str:
    return f"{value:,.6f}".rstrip("0").rstrip(".")


def _to_svg(axes: "Axes", title: str, tooltips: Iterator[str]) -> str:
    """Adds what matplotlib does not write: dark mode, an accessible name and the bars' tooltips."""
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.figure.savefig(file := io.StringIO(), format="svg", metadata=metadata)
    attributes, body = file.getvalue().partition("<svg ")[2].split(">", 1)
    # Ids would clash between the charts of a page, and clipping would halve the dots on an axis.
    body = re.sub(r'<g id="(bar|series)"', r'<g class="\1"', body)
    body = re.sub(r'(<(?:g|path) [^>]*?)(?:id="\w+_\d+"|clip-path="[^"]*")', r"\1", body)
    body = re.sub(
        '<g class="bar">', lambda g: f"{g[0]}<title>{escape(next(tooltips))}</title>", body
    )
    rules = "".join(
        f'.chart [style*="{part}: {light}"]{{{part}:{dark}!important}}'
        for light, dark in _DARK_MODE.items()
        for part in ("fill", "stroke")
    )
    dark_mode = f"<style>@media(prefers-color-scheme:dark){{{rules}}}</style>"
    return (
        f'<svg class="chart" role="img" aria-label="{escape(title)}" {attributes}>{dark_mode}{body}'
    )
