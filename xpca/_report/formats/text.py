"""The report as plain text for a terminal."""

import re
from collections.abc import Iterable

from xpca._lib.i18n import Translator
from xpca._lib.tables import DisplayLimits, escape_control_characters, get_display_width
from xpca._report.sections import Section

LIMITS = DisplayLimits(max_rows=100, max_columns=16)
LINE_WIDTH = 100
INDENT = "    "
BEFORE_TERM = r"(?= [-+] \d)"
BETWEEN_WORDS = r"(?= )|(?<=[\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC FULL STOP}\uff1b\uff1a])"


def render_text(sections: Iterable[Section], translate: Translator) -> str:
    return "\n\n".join(_render_section(section, translate) for section in sections)


def get_limits(section: Section, format_limits: DisplayLimits) -> DisplayLimits:
    """Return the lower of the section's and the format's limits."""
    limits = section.limits or format_limits
    return DisplayLimits(
        max_rows=min(limits.max_rows, format_limits.max_rows),
        max_columns=min(limits.max_columns, format_limits.max_columns),
    )


def describe_omitted(section: Section, limits: DisplayLimits, translate: Translator) -> list[str]:
    """Return a note on what exceeds `limits` in the section's table, or an empty list."""
    if section.table is None:
        return []
    omitted = section.table.count_omitted(limits)
    notes = []
    if omitted.row_count:
        notes.append(translate("Rows not shown: {:,}.", omitted.row_count))
    if omitted.column_count:
        notes.append(translate("Columns not shown: {:,}.", omitted.column_count))
    if not notes:
        return []
    return [
        " ".join(
            [
                *notes,
                translate("The JSON output has all values, and the Excel report up to 100,000."),
            ]
        )
    ]


def _render_section(section: Section, translate: Translator) -> str:
    underline = "-" * get_display_width(section.title)
    lines = [section.title, underline, *map(_wrap_line, section.lines)]
    if section.table is not None:
        limits = get_limits(section, LIMITS)
        lines += [section.table.to_text(limits), *describe_omitted(section, limits, translate)]
    return "\n".join(lines)


def _wrap_line(text: str) -> str:
    """Wrap a formula before its terms, and a sentence between words or after Chinese stops."""
    text = escape_control_characters(text)
    is_formula = re.match(r"[^=]* = -?\d\S* ", text) and re.search(BEFORE_TERM, text)
    lines = [""]
    for part in re.split(BEFORE_TERM if is_formula else BETWEEN_WORDS, text):
        if lines[-1] and get_display_width(lines[-1] + part) > LINE_WIDTH:
            lines.append(INDENT + part.lstrip())
        else:
            lines[-1] += part
    return "\n".join(lines)
