from xml.etree import ElementTree

import numpy as np
import pytest

from xpca._lib.tables import DisplayLimits, DisplayTable, get_display_width, render_text

TABLE = DisplayTable(
    title="Scores",
    label_header="city",
    row_labels=["北京", "a\nb", "<i>"],
    columns={
        "value": np.array([1.5, 2e-5, -3.0]),
        "share": np.array([0.5, 0.25, 0.25]),
        "kept": np.array([True, False, True]),
    },
    percent_columns=["share"],
)


def test_text_is_aligned_by_display_width():
    assert TABLE.to_text().splitlines() == [
        "          value   share  kept",
        "北京     1.5000  50.00%     *",
        "a\\nb  2.000e-05  25.00%",
        "<i>     -3.0000  25.00%     *",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("abc", 3), ("北京", 4), ("e\N{COMBINING ACUTE ACCENT}", 1), ("👩‍🔬", 2), ("é\n", 3)],
)
def test_display_width(text, expected):
    assert get_display_width(text) == expected


def test_truncated_table_shows_both_ends_in_row_order():
    table = TABLE._replace(row_order=np.array([2, 1, 0]), show_tail=True)
    lines = render_text(["Title"], [table], DisplayLimits(max_rows=2, max_columns=1)).splitlines()
    assert [line.split()[0] for line in lines[4:7]] == ["<i>", "...", "北京"]
    assert lines[7:] == ["... and 1 more", "... and 2 more columns"]


def test_split_columns_repeats_escaped_labels_in_html():
    tables = TABLE._replace(extra_labels={"year": [1, 2, 3]}).split_columns(2, max_columns=3)
    rows = list(ElementTree.fromstring(tables[1].to_html()).iter("tr"))
    assert [cell.text for cell in rows[0]] == ["city", "year", "kept"]
    assert [(cell.tag, cell.text) for cell in rows[3]] == [("th", "<i>"), ("th", "3"), ("td", "*")]


def test_extra_labels_become_a_multiindex():
    dataframe = TABLE._replace(extra_labels={"year": [1, 2, 3]}).to_dataframe("pandas")
    assert dataframe.loc[("<i>", 3), "value"] == -3


def test_missing_dataframe_library_error_names_the_package(monkeypatch):
    monkeypatch.setattr("xpca._lib.tables.find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install pandas"):
        TABLE.to_dataframe()


def test_two_level_header_spans_its_columns_and_nan_is_blank():
    table = DisplayTable(
        title="",
        label_header="row",
        row_labels=["r", "s"],
        columns={"A long title: x": np.array([1.0, np.nan]), "B: x": np.array([2, 3])},
        integer_columns=["A long title: x"],
        missing_text="",
        has_two_level_header=True,
    )
    assert table.to_text().splitlines() == [
        "   A long title  B",
        "              x  x",
        "r             1  2",
        "s                3",
    ]
    assert '<th scope="colgroup" colspan="1">A long title</th>' in table.to_html()
