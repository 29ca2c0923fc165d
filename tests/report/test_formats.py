import csv
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import xpca
from tests.references import STATES, make_correlated_data
from tests.report.cases import IRIS, STATES_FRAME, make_panel

openpyxl = pytest.importorskip("openpyxl")
figures = pytest.importorskip("xpca._report.figures")
LABELS = [
    "<script>x</script>",
    "=SUM(1)",
    "$x_{$",
    "{{ 7 * 7 }}",
    "北京",
    "007",
    "http://a.example",
]
NAMES = ["</svg><i>a", "=1+1", "$\\oops$", "收入"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def analysis_with_markup(rng):
    frame = pd.DataFrame(make_correlated_data(rng, 8, 4), [*LABELS, "@a\x07"], NAMES)
    return xpca.analyze(frame, 2, rotation="varimax", clusters=2)


@pytest.fixture
def scree_only(monkeypatch):
    """Draw only the first figure, in tests that do not examine the figures."""
    list_figures = figures.list_figures
    monkeypatch.setattr(figures, "list_figures", lambda *arguments: list_figures(*arguments)[:1])


@pytest.mark.slow
def test_html_is_self_contained_and_escapes_text(analysis_with_markup, tmp_path):
    analysis_with_markup.save(path := tmp_path / "report.html")
    page = Page(path)
    assert page.tags.count("svg") == page.tags.count("figcaption") == 12
    assert not {"script", "i", "link", "img", "image"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert {*LABELS, *NAMES, "@a\\x07"} <= set(page.texts)


@pytest.mark.slow
def test_score_plot_comes_first_with_groups(tmp_path):
    xpca.analyze(IRIS, 1, group="species").save(path := tmp_path / "report.html")
    captions = [text for text in Page(path).texts if text.startswith("Figure ")]
    assert captions[0].startswith("Figure 1. Scores by 'species'")


def test_twelve_by_twelve_matrix_is_one_html_table(rng, tmp_path, scree_only):
    xpca.analyze(make_correlated_data(rng, 30, 12)).save(path := tmp_path / "report.html")
    text = path.read_text(encoding="utf-8")
    section = text.partition('<section id="correlation">')[2].partition("</section>")[0]
    assert section.count("<table>") == 1
    assert ">X12</th>" in section


def test_workbook_stores_numbers_as_numbers_and_text_as_text(analysis_with_markup, tmp_path):
    analysis_with_markup.save(path := tmp_path / "report.xlsx")
    workbook = openpyxl.load_workbook(path)
    cells = [cell for sheet in workbook for row in sheet for cell in row]
    assert not any(cell.data_type == "f" or cell.hyperlink for cell in cells)
    assert {*LABELS, *NAMES} <= {cell.value for cell in cells}
    loadings = [row[1:3] for row in workbook["Loadings"].iter_rows(2, 5, values_only=True)]
    np.testing.assert_allclose(loadings, analysis_with_markup.model.loadings, 1e-14)
    assert workbook["Eigenvalues"]["C2"].number_format == "0.00%"
    chi2 = workbook["KMO and Bartlett's test"]["B3"].value
    assert chi2 == pytest.approx(analysis_with_markup.adequacy.chi2)


def test_scores_are_in_the_order_of_the_data(analysis_with_markup, tmp_path):
    analysis_with_markup.save(path := tmp_path / "scores.csv")
    rows = list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))
    assert [row["row"] for row in rows[:3]] == [LABELS[0], "'=SUM(1)", LABELS[2]]
    assert [float(row["composite"]) for row in rows] == analysis_with_markup.composite.tolist()
    assert [int(row["rank"]) for row in rows] == analysis_with_markup.ranking.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 1), (30, 2000), (150_000, 3)])
def test_report_is_small_for_any_shape(tmp_path, rng, shape):
    analysis = xpca.analyze(rng.standard_normal(shape), lang="zh")
    for name in "report.html", "report.xlsx":
        analysis.save(path := tmp_path / name)
        assert 5000 < path.stat().st_size < 4e6
    assert len(repr(analysis).splitlines()) < 400


@pytest.mark.slow
def test_unranked_rows_constant_column_and_many_clusters(tmp_path, rng):
    values = np.c_[make_correlated_data(rng, 80, 3), np.ones(80)]
    values[4, 1] = np.nan
    with pytest.warns(xpca.ConstantColumnWarning):
        analysis = xpca.analyze(values, 2, missing="drop", clusters=25, intervals=True)
    for suffix in "html", "xlsx", "csv", "json":
        analysis.save(tmp_path / f"report.{suffix}")
    assert not re.search(r"\bnan\b", (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert analysis.to_dict()["composite"][4] is None
    assert pd.read_csv(tmp_path / "report.csv").iloc[4, 1:].isna().all()
    assert "no rank: 1." in analysis.cautions[-1]


@pytest.mark.parametrize("suffix", ["html", "xlsx", "csv", "json"])
def test_output_replaces_only_an_earlier_output(tmp_path, scree_only, suffix):
    path = tmp_path / f"output.{suffix}"
    xpca.analyze(STATES, lang="zh", rotation="varimax", clusters=2).save(path)
    earlier, analysis = path.read_bytes(), xpca.analyze(STATES)
    analysis.save(path)
    assert path.read_bytes() != earlier

    data = STATES_FRAME.assign(rank=1, composite=2)
    {"html": data.to_html, "xlsx": data.to_excel, "csv": data.to_csv, "json": data.to_json}[suffix](
        path
    )
    contents = path.read_bytes()
    with pytest.raises(ValueError, match="not an earlier xpca output"):
        analysis.save(path)
    assert path.read_bytes() == contents


def test_output_with_data_added_by_the_user_is_not_replaced(tmp_path):
    analysis = xpca.analyze(STATES)
    analysis.save(scores_path := tmp_path / "scores.csv")
    scores = pd.read_csv(scores_path)
    scores.assign(gdp=1).to_csv(scores_path, index=False, encoding="utf-8-sig")
    scores.insert(1, "gdp", 1)
    scores.to_csv(inserted_path := tmp_path / "inserted.csv", index=False, encoding="utf-8-sig")
    analysis.save(workbook_path := tmp_path / "report.xlsx")
    workbook = openpyxl.load_workbook(workbook_path)
    workbook.properties.lastModifiedBy = "user"
    workbook.save(workbook_path)
    for path in scores_path, inserted_path, workbook_path:
        with pytest.raises(ValueError, match="not an earlier xpca output"):
            analysis.save(path)


def test_input_is_never_replaced(tmp_path):
    path = shutil.copy(STATES, tmp_path / "input.csv")
    (link := tmp_path / "link.csv").symlink_to(path)
    with pytest.raises(ValueError, match="also an input"):
        xpca.analyze(path).save(link)
    assert path.read_bytes() == STATES.read_bytes()


def test_failed_write_keeps_the_earlier_output(tmp_path, monkeypatch, scree_only):
    analysis = xpca.analyze(STATES)
    analysis.save(path := tmp_path / "report.html")
    earlier = path.read_bytes()
    monkeypatch.setattr(figures, "render_figure", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        analysis.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [earlier]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::xpca.FontWarning")
def test_figures_are_named_after_the_plot_functions(rng, tmp_path):
    from PIL import Image

    from xpca import plot

    analysis = xpca.analyze(make_panel(rng), 1, rank_by="year", plot_components=(1, 3))
    paths = analysis.save_figures(tmp_path / "new" / "figures")
    expected = {f"{name}.{suffix}" for name in plot.__all__ for suffix in ("png", "svg")}
    assert {path.name for path in paths[0].parent.iterdir()} == expected
    with Image.open(paths[0]) as image:
        assert image.info["dpi"] == pytest.approx((300, 300), abs=0.01)
    assert "PC3 (" in paths[0].with_name("biplot.svg").read_text(encoding="utf-8")


def test_figures_replace_only_earlier_figures(tmp_path, scree_only):
    analysis = xpca.analyze(STATES)
    png_path, svg_path = analysis.save_figures(tmp_path)
    assert analysis.save_figures(tmp_path) == [png_path, svg_path]
    png_path.unlink()
    svg_path.write_text("<svg/>")
    with pytest.raises(ValueError, match="not an earlier xpca output"):
        analysis.save_figures(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["<svg/>"]
