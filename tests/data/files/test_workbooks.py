import datetime
import zipfile

import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import STATES, compute_reference
from xpca._data.files import workbook

openpyxl, xlwt, _, _ = map(pytest.importorskip, ["openpyxl", "xlwt", "odf", "python_calamine"])
FRAME = pd.read_csv(STATES)
VALUES = FRAME.iloc[:, 1:].to_numpy()
ROWS = [list(FRAME), *FRAME.to_numpy().tolist()]


def write_workbook(path, **sheets):
    if path.suffix == ".xls":
        book = xlwt.Workbook()
        for name, rows in sheets.items():
            sheet = book.add_sheet(name)
            for i, j, cell in ((i, j, c) for i, row in enumerate(rows) for j, c in enumerate(row)):
                sheet.write(i, j, cell)
        book.save(path)
    else:
        with pd.ExcelWriter(path, engine="odf" if path.suffix == ".ods" else "openpyxl") as book:
            for name, rows in sheets.items():
                pd.DataFrame([dict(enumerate(row)) for row in rows]).to_excel(
                    book, sheet_name=name, header=False, index=False
                )
    return path


@pytest.mark.parametrize("suffix", [".xlsx", ".xls", ".ods"])
def test_table_is_found_at_an_offset_on_a_later_sheet(tmp_path, suffix):
    rows = [
        [],
        [],
        ["The states", *[None] * 7],
        *ROWS,
        ["Total", *VALUES.sum(axis=0).tolist()],
        [],
        ["Source: a census"],
    ]
    rows[5] = [f" {cell} " for cell in rows[5]]  # numbers stored as text
    path = write_workbook(
        tmp_path / f"x{suffix}", notes=[["Made in", 1977]], data=[[None, *row] for row in rows]
    )
    actual = xpca.analyze(path)
    assert_close(actual.model.eigenvalues, compute_reference(VALUES).eigenvalues)
    assert (actual.labels, actual.features) == (list(FRAME.State), list(FRAME)[1:])
    assert (
        "(sheet 'data'): 50 rows, 7 variables; row labels are from column 'State'"
        in actual.notes[0]
    )
    assert "Other sheets also hold numbers: 'notes'." in actual.notes[1]
    assert actual.notes[2:] == [
        "Header: row 4.",
        "Skipped titles and units: row 3.",
        "Skipped footnotes: row 57.",
        "Excluded as a summary of other rows: row 55, 'Total'.",
    ]


def test_other_sheets_are_named_and_selectable(tmp_path):
    path = write_workbook(tmp_path / "x.xlsx", top=ROWS[:11], whole=ROWS, again=ROWS)
    with pytest.warns(xpca.ReadingWarning, match="'top', 'again'. Select"):
        assert xpca.fit(path, columns=["Income", "Area"]).n_samples == 50
    assert [len(xpca.analyze(xpca.Sheet(path, name)).labels) for name in ("top", 1, "2")] == [
        10,
        10,
        50,
    ]
    with pytest.raises(ValueError, match=r"no sheet 'hole'. Did you mean 'whole'"):
        xpca.analyze(xpca.Sheet(path, "hole"))


def test_workbook_is_read_in_blocks_and_repeatedly(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(workbook, "BLOCK_CELLS", 1)
    x = rng.standard_normal((650, 3))
    path = write_workbook(
        tmp_path / "x.xlsx", data=[["a", "b", "c"], *x.tolist(), ["Note: made up"]]
    )
    assert_close(xpca.fit(path, 3, method="svd").transform(path), compute_reference(x).scores)


def test_dates_booleans_and_multiline_names_are_read(tmp_path):
    days = [datetime.date(2020, 1, day) for day in (1, 2, 3)]
    rows = [["day", "two\nlines", 2020], *zip(days, [True, False, True], [3, 1, 8], strict=True)]
    actual = xpca.analyze(write_workbook(tmp_path / "x.xlsx", data=rows))
    assert (actual.labels[0], actual.features) == ("2020-01-01", ["two lines", "2020"])
    assert_close(actual.model.mean, [2 / 3, 4])


@pytest.mark.parametrize(
    ("cell", "description"), [("#DIV/0!", "'#DIV/0!'"), (datetime.date(2020, 3, 1), "'2020-03-01'")]
)
def test_invalid_cell_is_located(tmp_path, cell, description):
    rows = [[], *map(list, ROWS)]
    rows[5][2] = cell
    with pytest.raises(
        ValueError, match=rf"'Illiteracy': {description}, first in row 6 \('Arkansas'\)"
    ):
        xpca.analyze(write_workbook(tmp_path / "x.xlsx", data=rows))


def test_oversized_or_damaged_workbook_is_refused(tmp_path):
    book = openpyxl.load_workbook(path := write_workbook(tmp_path / "x.xlsx", data=ROWS))
    book["data"]["XFD1048576"] = 1
    book.save(path)
    with pytest.raises(ValueError, match="row 1,048,576 and column 16,384"):
        xpca.fit(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match="damaged"):
        xpca.fit(path)


def test_text_file_with_a_workbook_suffix_is_read(tmp_path):
    FRAME.to_csv(path := tmp_path / "x.xls", sep="\t", index=False)
    assert_close(xpca.analyze(path).model.mean, VALUES.mean(axis=0))
    with pytest.raises(ValueError, match="`sheet` does not apply"):
        xpca.fit(xpca.Sheet(path, "data"))


def replace_in_archive(path, member, old, new):
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    assert old in contents[member]
    contents[member] = contents[member].replace(old, new, 1)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def test_rows_of_error_values_are_missing_values(tmp_path):
    rows = [list("abcdefg"), *VALUES.tolist()]
    rows[5] = rows[-1] = ["#DIV/0!"] * 7
    path = write_workbook(tmp_path / "x.xlsx", data=rows)
    with pytest.raises(ValueError, match=r"'a': '#DIV/0!' \(2 times\), first in row 6"):
        xpca.fit(path)
    assert_close(xpca.fit(path, missing="drop").mean, np.delete(VALUES, [4, 49], 0).mean(axis=0))


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
@pytest.mark.parametrize("rows", [[4], slice(None)], ids=["one cell", "whole column"])
def test_unevaluated_formulas_are_refused(tmp_path, engine, rows):
    cells = VALUES.astype(object)
    cells[rows, 6] = "=A2*2"
    path = tmp_path / "x.xlsx"
    pd.DataFrame(cells, columns=list("abcdefg")).to_excel(path, index=False, engine=engine)
    with pytest.raises(ValueError, match=r"(?s)'g': unevaluated formula.*Recalculate"):
        xpca.fit(path, missing="mean")
    assert_close(xpca.fit(path, columns=list("abcdef")).mean, VALUES[:, :6].mean(axis=0))


def test_formulas_with_saved_results_are_read(tmp_path):
    import xlsxwriter

    with xlsxwriter.Workbook(path := tmp_path / "x.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "b"])
        for row, value in enumerate([3, 1, 8, 4], 1):
            sheet.write(row, 0, value)
            sheet.write_formula(row, 1, f"=A{row + 1}-1", value=value - 1)
    assert_close(xpca.fit(path).mean, [4, 3])


@pytest.mark.parametrize(
    ("cell", "description"),
    [
        (b'table:formula="of:=1/0" office:value="0"><text:p>#DIV/0!</text:p>', "'#DIV/0!'"),
        (b'table:formula="of:=A" office:value="0"><text:p>Err:502</text:p>', "'#VALUE!'"),
        (b'table:formula="of:=1+1" office:value="0">', "unevaluated formula"),
    ],
)
def test_ods_errors_are_not_zero(tmp_path, cell, description):
    path = write_workbook(tmp_path / "x.ods", data=[["a", "b"], [3, 5], [1, 777], [8, 2]])
    replace_in_archive(path, "content.xml", b'office:value="777"><text:p>777</text:p>', cell)
    with pytest.raises(ValueError, match=f"'b': {description}, first in row 3"):
        xpca.fit(path)


def test_hidden_rows_columns_and_sheets_are_named_in_warnings(tmp_path):
    path = write_workbook(tmp_path / "x.xlsx", data=[[None, *row] for row in ROWS], old=ROWS[:5])
    book = openpyxl.load_workbook(path)
    book["data"].row_dimensions[7].hidden = book["data"].column_dimensions["C"].hidden = True
    book["old"].sheet_state = "hidden"
    book.save(path)
    with pytest.warns(xpca.ReadingWarning) as caught:
        assert_close(xpca.fit(path).mean, VALUES.mean(axis=0))
    messages = " ".join(str(warning.message) for warning in caught)
    assert "Hidden rows are included: 7." in messages
    assert "like the others: 'Income'." in messages
    assert "also hold numbers: 'old'" in messages


def test_hidden_ods_row_is_named_in_a_warning(tmp_path):
    path = write_workbook(tmp_path / "x.ods", data=[["a", "b"], [3, 5], [1, 7], [8, 2]])
    row_boundary = b"</table:table-row><table:table-row"
    hidden_boundary = row_boundary + b' table:visibility="collapse"'
    replace_in_archive(path, "content.xml", row_boundary, hidden_boundary)
    with pytest.warns(xpca.ReadingWarning, match="Hidden rows are included: 2"):
        assert xpca.fit(path).n_samples == 3


def test_formatted_empty_cell_far_from_the_table_is_ignored(tmp_path):
    book = openpyxl.load_workbook(path := write_workbook(tmp_path / "x.xlsx", data=ROWS))
    book["data"]["XFD1048576"].number_format = "0.00"
    book.save(path)
    assert_close(xpca.fit(path, columns=ROWS[0][1:]).mean, VALUES.mean(axis=0))
