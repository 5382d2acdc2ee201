"""The shared plot style, layout helpers and PNG rendering."""

import functools
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

WIDTH = 10.0  # inches
BLACK, BLUE, ORANGE, GREY = "#1d2733", "#2166ac", "#d9641e", "#8a94a0"
COLORS = [BLUE, ORANGE, "#3a9668", "#8f5fb5", "#c9a227", "#c2477d"]

_SMOOTHER_SPAN, _MIN_WINDOW_POINTS, _MIN_SMOOTHED_POINTS = 0.6, 35, 8

_RC_PARAMS: Any = {
    "text.parse_math": False,  # labels are user text, so `$` is literal
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # automatic placement measures every tick label, several times
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": matplotlib.cycler(color=COLORS),  # type: ignore[attr-defined]
    "legend.frameon": False,
    "figure.labelsize": 10,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.08,
}


def apply_style[**P, R](plot: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(plot)
    def plot_with_style(*args: P.args, **kwargs: P.kwargs) -> R:
        with matplotlib.rc_context(_RC_PARAMS):
            return plot(*args, **kwargs)

    return plot_with_style


def create_panels(
    count: int, ncols: int, height: float, *, width: float = WIDTH, **options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` axes. `height` is per row, and `width` is of a full row."""
    columns, rows = min(count, ncols), -(-count // ncols)
    figure = Figure(figsize=(width * columns / ncols, 0.6 + height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def set_log_scale(axis: Axis, values: Any) -> None:
    """Use a log scale with decimal tick labels. `values` are the data that the axis shows."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    is_narrow = np.max(values) < 100 * np.min(values)
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,), numticks=8))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


def plot_points(axes: Axes, x: Any, y: Any, color: str = BLUE, **options: Any) -> None:
    """Draw a scatter plot whose marker size and opacity decrease with the point count."""
    count = max(len(x), 1)
    defaults: dict[str, Any] = {"marker": "o", "markersize": np.clip(14 / count**0.25, 1.2, 4.5)}
    defaults |= {"alpha": np.clip(9 / count**0.45, 0.08, 0.85), "markeredgewidth": 0}
    axes.plot(x, y, linestyle="", color=color, **defaults | options)


def plot_smoother(axes: Axes, x: Any, y: Any) -> None:
    """Draw a local linear regression with tricube weights (LOESS), on the axes' own scales."""
    transforms = axes.xaxis.get_transform(), axes.yaxis.get_transform()
    x, y = (t.transform(np.asarray(v, float)) for t, v in zip(transforms, (x, y), strict=True))
    if len(x) < _MIN_SMOOTHED_POINTS or np.ptp(x) == 0:
        return
    grid = np.unique(np.quantile(x, np.linspace(0.01, 0.99, 40)))
    offsets = x - grid[:, None]
    span = max(_SMOOTHER_SPAN, _MIN_WINDOW_POINTS / len(x))  # above 1, it widens the window
    bandwidths = max(span, 1) * np.quantile(np.abs(offsets), min(span, 1), axis=1, keepdims=True)
    weights = np.clip(1 - np.abs(offsets / (1.001 * bandwidths + 1e-9 * np.ptp(x))) ** 3, 0, 1) ** 3
    weights /= weights.sum(axis=1, keepdims=True)
    center = np.sum(weights * offsets, axis=1, keepdims=True)
    variance = np.sum(weights * (offsets - center) ** 2, axis=1, keepdims=True)
    fitted = weights * (1 - center * (offsets - center) / (variance + (1e-6 * np.ptp(x)) ** 2)) @ y
    curve = (t.inverted().transform(v) for t, v in zip(transforms, (grid, fitted), strict=True))
    axes.plot(*curve, color=ORANGE, linewidth=1.6, label="smoother")


def add_legend(figure: Figure, axes: Sequence[Axes]) -> None:
    """Add one legend to the figure, with each label once."""
    entries = {
        label: handle
        for ax in axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if entries:
        columns = max(1, int(figure.get_figwidth() / 1.9))
        legend = figure.legend(entries.values(), entries, loc="outside upper center", ncols=columns)
        for line in legend.get_lines():  # undo the scaling of plot_points
            line.set(alpha=1, markersize=5)


def detach_arviz_figure(collection: Any) -> Figure:
    """Return the figure, unregistered from pyplot so that it can be garbage collected."""
    from matplotlib import pyplot

    figure: Figure = collection.viz["figure"].item()
    pyplot.close(figure)
    return figure


@apply_style
def render_png(figure: Figure, dpi: int = 130) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        # One pass of the layout, where savefig would draw everything twice.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(
            buffer,
            format="png",
            dpi=dpi,
            metadata={"Software": "stangen"},
            pil_kwargs={"compress_level": 3},
        )
    return buffer.getvalue()
