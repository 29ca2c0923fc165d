"""Position labels near their points so that they cover no marker and no other label."""

import math
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes

from xpca.plot._axes import POINTS_PER_INCH
from xpca.plot._text import get_text_properties, measure_text

# All lengths are in points.
CELL_SIZE = 1.5
MARKER_RADIUS = 3.0
MIN_LEADER_LENGTH = 7.0  # A label farther than this from its point gets a leader line.
NEIGHBOR_DISTANCE = 30.0  # within which a label could be attributed to the wrong point
AMBIGUITY_PENALTY = 12.0  # the extra distance worth moving to be nearest to the label's own point
LINE_PENALTY = 4.0  # the extra distance worth moving to uncover one cell of a line


class LabelPlacer:
    """An occupancy grid over the axes. The axes' limits must not change after it is created.

    Markers and labels are never covered. Lines are covered only if the nearest position that
    avoids them is much farther away.
    """

    def __init__(self, ax: Axes) -> None:
        figure = ax.get_figure(root=True)
        assert figure is not None
        if engine := figure.get_layout_engine():
            for _ in range(2):  # Applying the aspect ratio changes the ticks, and so the layout.
                engine.execute(figure)
                ax.apply_aspect()
        ax.apply_aspect()
        self._ax = ax
        self._points_per_pixel = POINTS_PER_INCH / figure.dpi
        size = np.asarray(ax.bbox.size) * self._points_per_pixel
        shape = np.maximum(size // CELL_SIZE, 1).astype(int)
        self._is_occupied = np.zeros(shape, bool)
        self._has_line = np.zeros(shape, bool)

    def add_markers(self, positions: np.ndarray, radius: float = MARKER_RADIUS) -> None:
        """Reserve the area of markers at `positions` (n, 2), in data coordinates."""
        for center in self._to_points(positions):
            self._reserve_box(center - radius, center + radius)

    def add_line(self, vertices: np.ndarray) -> None:
        """Record a polyline through `vertices` (n, 2), in data coordinates."""
        points = self._to_points(vertices)
        for start, end in pairwise(points):
            self._mark_segment(start, end)

    def add_label(
        self,
        text: str,
        position: np.ndarray,
        *,
        color: str,
        font_size: float,
        max_distance: float = math.inf,
        offset: np.ndarray | tuple[float, float] = (2, 1),
        neighbors: np.ndarray | tuple[()] = (),
    ) -> None:
        """Label `position` (2,), unless there is no free area within `max_distance` of it.

        The label goes as close as possible to `offset` from the position. If it is then nearer
        to one of `neighbors` (n, 2), it gets a leader line.
        """
        if not text:
            return
        (anchor,) = self._to_points(position)
        size = measure_text(text, font_size)
        others = self._to_points(np.asarray(neighbors))
        others = others[np.linalg.norm(others - anchor, axis=1) < NEIGHBOR_DISTANCE]
        center = self._find_center(anchor, anchor + offset, others, size, max_distance)
        if center is None:
            return
        lower, upper = center - size / 2, center + size / 2
        self._reserve_box(lower, upper)
        nearest = np.clip(anchor, lower, upper)
        leader = None
        is_distant = np.linalg.norm(nearest - anchor) > MIN_LEADER_LENGTH
        if is_distant or _is_ambiguous(anchor, others, center[0], center[1], size[0]):
            self._mark_segment(anchor, nearest)
            leader = {
                "arrowstyle": "-",
                "color": color,
                "linewidth": 0.4,
                "linestyle": (0, (3, 2)),
                "shrinkA": 0,
                "shrinkB": 2,
                "relpos": tuple((nearest - lower) / size),
                "patchA": None,
            }
        annotation = self._ax.annotate(
            text,
            tuple(position),
            tuple(center - anchor),
            textcoords="offset points",
            arrowprops=leader,
            ha="center",
            va="center",
            color=color,
            fontsize=font_size,
            **get_text_properties([text]),
        )
        annotation.set_in_layout(False)

    def _find_center(
        self,
        anchor: np.ndarray,
        target: np.ndarray,
        others: np.ndarray,
        size: np.ndarray,
        max_distance: float,
    ) -> np.ndarray | None:
        """Return the center of the best free box of `size`, or None if there is none."""
        box_shape = np.ceil(size / CELL_SIZE).astype(int)
        if (box_shape > self._is_occupied.shape).any():
            return None
        overlaps = _sum_windows(self._is_occupied, box_shape)
        x = ((np.arange(overlaps.shape[0]) + box_shape[0] / 2) * CELL_SIZE)[:, None]
        y = ((np.arange(overlaps.shape[1]) + box_shape[1] / 2) * CELL_SIZE)[None, :]

        distance = _compute_distance(anchor, x, y, size)
        # The second term prefers a box that is beside the target to one that meets it at a corner.
        cost = distance + 0.1 * np.hypot(x - target[0], 2 * (y - target[1]))
        cost += LINE_PENALTY * np.sqrt(_sum_windows(self._has_line, box_shape))
        cost[_is_ambiguous(anchor, others, x, y, size[0])] += AMBIGUITY_PENALTY
        cost[(overlaps > 0) | (distance > max_distance)] = np.inf
        x_index, y_index = np.unravel_index(np.argmin(cost), cost.shape)
        if np.isinf(cost[x_index, y_index]):
            return None
        return np.array([x[x_index, 0], y[0, y_index]])

    def _to_points(self, positions: np.ndarray) -> np.ndarray:
        """Convert data coordinates to points from the lower left corner of the axes."""
        pixels = self._ax.transData.transform(np.reshape(positions, (-1, 2))) - self._ax.bbox.p0
        return np.asarray(pixels * self._points_per_pixel)

    def _reserve_box(self, lower: np.ndarray, upper: np.ndarray) -> None:
        left, bottom = np.floor(lower / CELL_SIZE).clip(0).astype(int)
        right, top = np.ceil(upper / CELL_SIZE).clip(0).astype(int)
        self._is_occupied[left:right, bottom:top] = True

    def _mark_segment(self, start: np.ndarray, end: np.ndarray) -> None:
        sample_count = 2 + int(np.linalg.norm(end - start) / CELL_SIZE)
        cells = (np.linspace(start, end, sample_count) // CELL_SIZE).astype(int)
        cells = cells[((cells >= 0) & (cells < self._has_line.shape)).all(axis=1)]
        self._has_line[cells[:, 0], cells[:, 1]] = True


def _compute_distance(
    point: np.ndarray, x: np.ndarray, y: np.ndarray, size: np.ndarray
) -> np.ndarray:
    """Return the distance from `point` to each box of `size` that is centered at (`x`, `y`)."""
    gap_x = np.maximum(np.abs(x - point[0]) - size[0] / 2, 0)
    gap_y = np.maximum(np.abs(y - point[1]) - size[1] / 2, 0)
    return np.asarray(np.hypot(gap_x, gap_y))


def _is_ambiguous(
    anchor: np.ndarray, others: np.ndarray, x: np.ndarray, y: np.ndarray, width: float
) -> np.ndarray:
    """Test whether any of `others` is nearer than `anchor` to the midline of a label at (x, y)."""
    midline = np.array([width, 0])
    anchor_distance = _compute_distance(anchor, x, y, midline)
    result = np.zeros(anchor_distance.shape, bool)
    for other in others:
        result |= _compute_distance(other, x, y, midline) < anchor_distance + 1
    return result


def _sum_windows(grid: np.ndarray, window_shape: np.ndarray) -> np.ndarray:
    """Sum `grid` over every window of `window_shape`, with a summed-area table."""
    width, height = window_shape
    table = np.pad(grid.cumsum(axis=0, dtype=np.int32).cumsum(axis=1), ((1, 0), (1, 0)))
    columns = table[width:] - table[:-width]
    return np.asarray(columns[:, height:] - columns[:, :-height])
