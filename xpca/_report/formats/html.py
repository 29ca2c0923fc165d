"""The report as one self-contained HTML file, with inline SVG figures."""

import re
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from xpca._lib.errors import FontWarning, import_optional, suppress_warnings
from xpca._lib.i18n import Translator
from xpca._lib.tables import DisplayLimits, escape_control_characters
from xpca._report.formats import GENERATOR, has_marker
from xpca._report.formats.text import describe_omitted, get_limits
from xpca._report.results import Results
from xpca._report.sections import Section, build_sections

LIMITS = DisplayLimits(max_rows=400, max_columns=41)
MAX_COLUMNS_PER_TABLE = 14  # the most that fit across a printed page
MIN_WIDE_TABLE_COLUMNS = 10  # From here, a table is set in smaller type.
MAX_UNBROKEN_ROWS = 24  # A longer table may continue on the next printed page.
LEADING_SECTIONS = "data", "cautions"
LABEL_HEADER = ' class="label" scope="col"'
# A term of a formula, or a flag. The template keeps each on one line.
UNBROKEN_PATTERN = re.compile(r"([-+] \d[\d.e+-]* \w+|--[a-z][a-z-]*)")


def write(file: BinaryIO, results: Results, translate: Translator) -> None:
    jinja2 = import_optional("jinja2", extra="cli", purpose="An HTML report")
    from xpca._report.figures import list_figures, render_figure

    specs, figure_numbers = list_figures(results, translate), count(1)
    sections = build_sections(results, translate)
    rendered = []
    for section in sorted(sections, key=lambda section: section.name not in LEADING_SECTIONS):
        figures = []
        for spec in (spec for spec in specs if spec.section == section.name):
            with suppress_warnings(FontWarning):  # The browser supplies the fonts.
                svg = render_figure(spec, translate, ["svg"])["svg"].decode()
            caption = translate("Figure {}. {}", next(figure_numbers), spec.caption)
            figures.append({"svg": _make_inline(svg), "caption": caption})
        rendered.append(_render_section(section, translate) | {"figures": figures})

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = environment.from_string(source).render(
        title=translate("Principal component analysis"),
        language="zh-CN" if translate.language == "zh" else "en",
        generator=GENERATOR,
        sections=rendered,
    )
    file.write(page.encode(errors="replace"))


def is_own_output(path: Path) -> bool:
    return has_marker(path, f'<meta name="generator" content="{GENERATOR}">'.encode())


def _render_section(section: Section, translate: Translator) -> dict[str, Any]:
    limits = get_limits(section, LIMITS)
    tables = []
    if section.table is not None:
        for table in section.table.split_columns(MAX_COLUMNS_PER_TABLE, limits.max_columns):
            classes = ["table"]
            if len(table.columns) >= MIN_WIDE_TABLE_COLUMNS:
                classes.append("wide")
            if min(table.row_count, limits.max_rows) <= MAX_UNBROKEN_ROWS:
                classes.append("short")
            label_count = len(table.label_columns)
            markup = table.to_html(limits).replace(' scope="col"', LABEL_HEADER, label_count)
            tables.append({"html": markup, "classes": " ".join(classes)})
    return {
        "name": section.name,
        "title": section.title,
        "lines": [
            UNBROKEN_PATTERN.split(escape_control_characters(line)) for line in section.lines
        ],
        "tables": tables,
        "notes": describe_omitted(section, limits, translate),
    }


def _make_inline(svg: str) -> str:
    """Remove the XML prolog and the metadata, which HTML does not allow."""
    return re.sub(r"<metadata>.*?</metadata>", "", svg[svg.index("<svg") :], count=1, flags=re.S)
