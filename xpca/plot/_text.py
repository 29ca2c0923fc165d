"""Prepare user-supplied text for Matplotlib: font selection, wrapping and measurement."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import wcwidth
from matplotlib import font_manager, rcParams
from matplotlib.textpath import text_to_path

from xpca._lib.errors import FontWarning, warn
from xpca._lib.tables import escape_control_characters, get_display_width

CJK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans SC", "Source Han Sans SC", "Microsoft YaHei", "PingFang SC"),
    *("Hiragino Sans GB", "SimHei", "WenQuanYi Zen Hei", "WenQuanYi Micro Hei", "Heiti TC"),
    *("Noto Sans CJK JP", "Arial Unicode MS", "Droid Sans Fallback", "SimSun"),
)
LINE_WIDTH = 36  # display columns; a Chinese character takes two
MAX_LINE_COUNT = 4
MAX_LABEL_LENGTH = 1000  # characters examined, which bounds the time to wrap
LINE_SPACING = 1.3  # line height over font size


@functools.cache
def find_cjk_fonts() -> list[str]:
    """Return a list of the preferred installed CJK font, or an empty list."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [name for name in CJK_FONTS if name in installed][:1]


def get_text_properties(texts: Iterable[str]) -> dict[str, Any]:
    """Return `Text` properties that draw `texts` literally, in a font that has their glyphs."""
    families = list(rcParams["font.family"])
    if any(_has_wide_characters(text) for text in texts):
        if not find_cjk_fonts() and families == ["sans-serif"]:
            warn(
                "Matplotlib found no font with Chinese characters. Install one, such as Noto Sans "
                "CJK, and delete the font list in matplotlib.get_cachedir().",
                FontWarning,
            )
        families += find_cjk_fonts()
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def _has_wide_characters(text: str) -> bool:
    return any(get_display_width(line) > len(line) for line in text.splitlines())


def wrap_label(label: object, width: int = LINE_WIDTH) -> str:
    """Wrap `label` to `width` display columns. Lines past `MAX_LINE_COUNT` become an ellipsis."""
    text = escape_control_characters(str(label)[:MAX_LABEL_LENGTH])
    if get_display_width(text) <= width:
        return text
    lines = wcwidth.wrap(text, width) or [""]
    if len(lines) > MAX_LINE_COUNT:
        lines = [*lines[: MAX_LINE_COUNT - 1], lines[MAX_LINE_COUNT - 1] + "…"]
    return "\n".join(lines)


def count_lines(texts: Iterable[str]) -> int:
    """Return the largest number of lines in any of `texts`."""
    return max((text.count("\n") + 1 for text in texts), default=1)


def measure_text(text: str, font_size: float) -> np.ndarray:
    """Return the width and height of `text` in points."""
    families = get_text_properties([text])["fontfamily"]
    font = font_manager.FontProperties(family=families, size=font_size)
    lines = text.split("\n")
    widths = [text_to_path.get_text_width_height_descent(line, font, False)[0] for line in lines]
    # Hinting, or a browser's own font, can make the text slightly wider.
    return np.array([1.05 * max(widths) + 1, LINE_SPACING * font_size * len(lines)])
