"""The layers of a plot in the plane of two components: points, groups and arrows.

Drawing has two phases. The `draw_*` functions add everything that affects the layout to a `Canvas`,
and `Canvas.place_labels` then positions the labels in the space that remains.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from matplotlib import patches
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from xpca._analysis.common.panel import Keys, compute_group_means
from xpca._lib.tables import get_display_width
from xpca.plot._axes import BLUE, FONT_SIZE, ORANGE, POINTS_PER_INCH, TEXT_COLOR, add_legend
from xpca.plot._placement import MARKER_RADIUS, LabelPlacer
from xpca.plot._text import get_text_properties, measure_text, wrap_label

MAX_POINT_COUNT = 2000
MAX_ARROW_COUNT = 20
MAX_LEGEND_LENGTH = 20
MAX_LABELED_ROW_COUNT = 60  # With more rows, only the outermost are labeled.
OUTERMOST_ROW_COUNT = 15
MAX_ARROW_LABEL_WIDTH = 24  # display columns; longer names go in a key below the plot
ROW_LABEL_DISTANCE = 20  # points
MEAN_MARKER_SIZE = 9  # points
KEY_FONT_SIZE = 7
# The lengths are coprime, so that 35 groups get distinct styles. The colors are Okabe and Ito's.
GROUP_COLORS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#333333"
GROUP_MARKERS = "os^Dv"


class Label(NamedTuple):
    text: str
    position: np.ndarray
    color: str
    font_size: float
    max_distance: float = math.inf
    offset: Any = (2, 1)
    neighbors: Any = ()


@dataclass
class Canvas:
    """Axes, with the obstacles drawn on them and the labels that remain to be positioned."""

    ax: Axes
    markers: list[tuple[np.ndarray, float]] = field(default_factory=list)  # positions and radius
    lines: list[np.ndarray] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)  # in order of priority

    def add_line(self, vertices: np.ndarray) -> None:
        self.lines.append(vertices)
        self.ax.update_datalim(vertices)

    def place_labels(self, margin: float) -> None:
        """Fix the limits, with equal scales on both axes, and position the labels."""
        self.ax.update_datalim([(0, 0)])
        # The margin goes into the data limits, since equalizing the scales can consume `margins`.
        corners = self.ax.dataLim.get_points()
        padding = margin * (np.ptp(corners, axis=0).max() or 1)
        self.ax.update_datalim([corners[0] - padding, corners[1] + padding])
        self.ax.margins(0)
        self.ax.autoscale_view()
        self.ax.set_aspect("equal", adjustable="datalim")
        placer = LabelPlacer(self.ax)
        for positions, radius in self.markers:
            placer.add_markers(positions, radius)
        for vertices in self.lines:
            placer.add_line(vertices)
        for label in self.labels:
            placer.add_label(**label._asdict())


def sample_rows(points: np.ndarray) -> np.ndarray:
    """Return the rows of `points` (n, 2) to draw, outermost first.

    Past `MAX_POINT_COUNT`, these are the outermost rows and a random sample of the others.
    """
    squared_norms = np.einsum("ij,ij->i", points, points)
    rows = np.flatnonzero(~np.isnan(squared_norms))
    if len(rows) > MAX_POINT_COUNT:
        count = MAX_LABELED_ROW_COUNT
        outermost = np.argpartition(-squared_norms[rows], count)[:count]
        sample = np.random.default_rng(0).choice(len(rows), MAX_POINT_COUNT - count, replace=False)
        rows = rows[np.union1d(outermost, sample)]
    return np.asarray(rows[np.argsort(-squared_norms[rows], kind="stable")])


def draw_points(canvas: Canvas, points: np.ndarray, rows: np.ndarray, groups: Keys | None) -> None:
    """Draw `points[rows]`, with a color and a marker for each group. A row with none is gray."""
    style: dict[str, Any] = {"s": 18 if len(rows) < 200 else 8, "alpha": 0.8, "linewidths": 0}
    canvas.markers.append((points[rows], MARKER_RADIUS))
    if groups is None:
        canvas.ax.scatter(points[rows, 0], points[rows, 1], color=BLUE, **style)
        return
    codes = groups.codes[rows]
    style_indices = np.where(codes < 0, -1, codes % (len(GROUP_COLORS) * len(GROUP_MARKERS)))
    for index in np.unique(style_indices):
        members = points[rows[style_indices == index]]
        canvas.ax.scatter(members[:, 0], members[:, 1], **style, **_get_group_style(index))


def label_rows(canvas: Canvas, points: np.ndarray, rows: np.ndarray, labels: Sequence[Any]) -> None:
    if not len(labels):
        return
    labeled = rows if len(rows) <= MAX_LABELED_ROW_COUNT else rows[:OUTERMOST_ROW_COUNT]
    canvas.labels += [
        Label(wrap_label(labels[row]), points[row], TEXT_COLOR, FONT_SIZE - 1, ROW_LABEL_DISTANCE)
        for row in labeled.tolist()
    ]


def draw_groups(canvas: Canvas, points: np.ndarray, groups: Keys, level: float | None) -> None:
    """Draw the group means, the ellipses at `level`, and a legend or, if too long, labels."""
    means = compute_group_means(points, groups)
    codes = np.flatnonzero(~np.isnan(means[:, 0])).tolist()
    if len(codes) > MAX_LABELED_ROW_COUNT:  # The means and ellipses would hide the points.
        return
    has_legend = len(codes) <= MAX_LEGEND_LENGTH
    handles = []
    for code in codes:
        style = _get_group_style(code)
        x, y = means[code]
        canvas.ax.plot(x, y, markersize=MEAN_MARKER_SIZE, markeredgecolor="black", **style)
        handles.append(Line2D([], [], linestyle="", markersize=5, **style))
        if level is not None:
            members = points[(groups.codes == code) & ~np.isnan(points).any(axis=1)]
            _draw_ellipse(canvas, members, level, style["color"])
        if not has_legend:
            text = wrap_label(groups.names[code])
            canvas.labels.append(Label(text, means[code], style["color"], FONT_SIZE))
    canvas.markers.append((means[codes], MEAN_MARKER_SIZE * 0.7))
    if has_legend and codes:
        texts = [wrap_label(groups.names[code], 24) for code in codes]
        add_legend(canvas.ax, handles, texts, wrap_label(groups.title, 24))


def draw_overall_ellipse(canvas: Canvas, points: np.ndarray, level: float) -> None:
    _draw_ellipse(canvas, points[~np.isnan(points).any(axis=1)], level, BLUE)


def _get_group_style(code: int) -> dict[str, Any]:
    if code < 0:
        return {"color": "#b9c0c8", "marker": "o"}
    return {
        "color": GROUP_COLORS[code % len(GROUP_COLORS)],
        "marker": GROUP_MARKERS[code % len(GROUP_MARKERS)],
    }


def _draw_ellipse(canvas: Canvas, points: np.ndarray, level: float, color: str) -> None:
    """Draw the region that holds `level` of a normal distribution fitted to `points` (n, 2)."""
    if len(points) < 3:  # The covariance matrix is singular.
        return
    variances, axes = np.linalg.eigh(np.cov(points, rowvar=False))
    chi2_quantile = -2 * math.log1p(-level)  # of 2 degrees of freedom
    minor, major = 2 * np.sqrt(chi2_quantile * variances.clip(0))
    ellipse = patches.Ellipse(
        tuple(points.mean(axis=0)),
        major,
        minor,
        angle=math.degrees(math.atan2(axes[1, 1], axes[0, 1])),
        facecolor=(color, 0.08),
        edgecolor=color,
        linewidth=0.9,
        zorder=0.5,
    )
    canvas.ax.add_patch(ellipse)
    canvas.add_line(ellipse.get_patch_transform().transform(make_unit_circle()))


def make_unit_circle() -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 61)
    return np.column_stack([np.cos(angles), np.sin(angles)])


def select_longest_arrows(tips: np.ndarray) -> np.ndarray:
    """Return the indices of the longest of `tips` (m, 2), in ascending order."""
    return np.sort(np.argsort(-np.linalg.norm(tips, axis=1), kind="stable")[:MAX_ARROW_COUNT])


def needs_key(names: Sequence[str]) -> bool:
    """Return whether any of `names` is too long to stand beside its arrow."""
    return any(get_display_width(name) > MAX_ARROW_LABEL_WIDTH for name in names)


def draw_arrows(
    canvas: Canvas, tips: np.ndarray, texts: Sequence[str], color: str = ORANGE
) -> None:
    """Draw arrows from the origin to `tips` (m, 2)."""
    style = {"arrowstyle": "-|>", "color": color, "linewidth": 0.9, "mutation_scale": 8}
    canvas.markers.append((tips, 2))
    for index in np.argsort(-np.linalg.norm(tips, axis=1), kind="stable"):
        tip = tips[index]
        canvas.ax.annotate("", tip, (0, 0), arrowprops=style | {"shrinkA": 0, "shrinkB": 0})
        canvas.add_line(np.array([(0, 0), tip]))
        outward = 40 * tip / (np.linalg.norm(tip) or 1)
        label = Label(text=wrap_label(texts[index]), position=tip, color=color, font_size=FONT_SIZE)
        canvas.labels.append(label._replace(offset=outward, neighbors=np.delete(tips, index, 0)))


def draw_key(canvas: Canvas, symbols: Sequence[str], names: Sequence[str]) -> None:
    """List each symbol with its variable's name, in columns below the x axis."""
    ax = canvas.ax
    # The axes' final width is not known yet. It is at least this wide, even with a legend.
    available_width = 0.9 * ax.bbox.width * POINTS_PER_INCH / ax.figure.dpi
    column_count = 2 if available_width > 300 else 1
    line_width = max(int(available_width / column_count / (0.55 * KEY_FONT_SIZE)), 24)
    entries = [
        f"{symbol}  " + wrap_label(name, line_width).replace("\n", "\n" + "\N{EM SPACE}" * 2)
        for symbol, name in zip(symbols, names, strict=True)
    ]
    left = 0.0
    for indices in np.array_split(np.arange(len(entries)), min(column_count, len(entries))):
        text = "\n".join(entries[index] for index in indices)
        ax.annotate(
            text,
            (0, 0),
            (left, -6),
            xycoords=("axes fraction", ax.xaxis.label),
            textcoords="offset points",
            va="top",
            color=TEXT_COLOR,
            fontsize=KEY_FONT_SIZE,
            annotation_clip=False,
            **get_text_properties([text]),
        )
        left += measure_text(text, KEY_FONT_SIZE)[0] + 6
