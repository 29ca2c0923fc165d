"""Layout detection in text files."""

import itertools

import numpy as np
import pytest

import xpca
from xpca._data.files import delimited

CLEAN = "town,a,b\nP,1.5,20\nQ,2,10\nR,4,45\nS,3,30\nT,7,50\n"
BODY = CLEAN.partition("\n")[2]
VALUES = [[1.5, 20], [2, 10], [4, 45], [3, 30], [7, 50]]


def replace_labels(*labels):
    rows = (line.partition(",")[2] for line in CLEAN.splitlines())
    return "\n".join(f"{label},{row}" for label, row in zip(labels, rows, strict=True))


def append_column(*cells):
    return "\n".join(map("{},{}".format, CLEAN.splitlines(), cells))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n") + ",,,,\n\n",
        CLEAN.replace("P,1.5", '"P","1.5e0"').strip(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", "   "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " ").replace(".", ","),
        CLEAN.replace("1.5", '"1,5"'),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Survey,,\nUnits: kg, 2020\n\n" + CLEAN,
        "2020,,\n" + CLEAN,
        "town,a,b\n,(kg),%\n" + BODY,
        ",(kg),(cm)\n" + CLEAN,
        ",Size,\n" + CLEAN,
        ",,,\n," + CLEAN.replace("\n", "\n,"),
        CLEAN.replace("R,", "\n,,\nR,"),
        CLEAN.replace("1.5", "\uff11.\uff15").replace("45", "$45"),
    ],
)
def test_common_layouts_give_the_same_table(read_text, content):
    actual = read_text(content)
    assert (actual.labels, actual.key_labels) == (list("PQRST"), ("town",))
    assert (actual.values, actual.names) == (VALUES, ("a", "b"))


@pytest.mark.parametrize(
    ("encoding", "delimiter", "title", "footer", "separators"),
    list(
        itertools.product(
            ["utf-8-sig", "gb18030", "utf-16"],
            ",;\t",
            ["", "各地区经济发展状况\n单位：万元\n\n"],  # noqa: RUF001
            ["", "\n资料来源：统计年鉴, 2020\n"],  # noqa: RUF001
            [",.", ".,"],
        )
    ),
)
def test_encoding_delimiter_title_and_number_format_combine(
    tmp_path, encoding, delimiter, title, footer, separators
):
    x = np.array([[1234.5, 3], [22222.25, 1], [-1e6, 8], [4, 7]])
    translation = str.maketrans(",.", separators)
    rows = [
        [
            region,
            f'"{a:,.2f}"'.translate(translation),
            f" {b:.1f}% ".translate(translation).join('""'),
        ]
        for region, (a, b) in zip(["北京", "上海", "天津", "黑龙江"], x, strict=True)
    ]
    lines = map(delimiter.join, [["地区", "生产总值", "失业率"], *rows])
    (path := tmp_path / "x.txt").write_text(title + "\r\n".join(lines) + "\n" + footer, encoding)
    actual = xpca.analyze(path)
    assert (actual.labels[-1], actual.features) == ("黑龙江", ["生产总值", "失业率"])
    assert actual.model.mean == pytest.approx(x.mean(axis=0) / [1, 100])
    assert encoding.removesuffix("-sig").upper() in actual.notes[0]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (
            ('"1,234"', '"12,345,678"', '"-1,000.5"', 7, '"1,23,456"'),
            [1234, 12345678, -1000.5, 7, 123456],
        ),
        (("1 234", "1\xa0234.5", "1'234", "(12)", "\u22123"), [1234, 1234.5, 1234, -12, -3]),
        (("2.1%", "50 %", 0, "-3%", "1e1%"), [0.021, 0.5, 0, -0.03, 0.1]),
        (("€5", "6 €", "-$7", "$-8", "¥9.5"), [5, 6, -7, -8, 9.5]),
    ],
)
def test_formatted_numbers_are_parsed(read_text, cells, values):
    assert [row[2] for row in read_text(append_column("c", *cells)).values] == values


def test_ambiguous_separator_requires_decimal(read_text):
    content = "town;a;b\nP;1,234;1\nQ;2,500;3\nR;17;2\n"
    for separator in ",.":
        with pytest.raises(ValueError, match=r"(?s)'a': '1.234'.* line 2.*`decimal='.'`"):
            read_text(content.replace(",", separator))
    assert read_text(content, decimal=",").values[0] == [1.234, 1]
    assert read_text(content, decimal=".").values[0] == [1234, 1]
    assert read_text(content.replace(";3", ";3,5")).values[0] == [1.234, 1]
    assert read_text(content.replace(";3", ";3.5")).values[0] == [1234, 1]


def test_late_value_that_contradicts_the_format_is_refused(read_text):
    rows = "".join(f"r{i},{i % 7},{i % 5}.5\n" for i in range(1200))
    for cell in '"1,234"', '"1,5"', "3%":
        with pytest.raises(ValueError, match=r"Column 'a': .* line 1202"):
            read_text(f"town,a,b\n{rows}last,{cell},1\n", block_bytes=None)


def test_ascii_head_is_read_as_utf8(read_text, monkeypatch):
    monkeypatch.setattr(delimited, "ENCODING_SAMPLE_BYTES", 20)
    assert read_text(CLEAN.replace("T", "Té")).labels[-1] == "Té"
    with pytest.raises(ValueError, match=r"not valid UTF-8 text.* `encoding="):
        read_text(content := CLEAN.replace("T", "Té").encode("cp1252"))
    assert read_text(content, encoding="cp1252").labels[-1] == "Té"


def test_labels_can_contain_spaces(read_text):
    actual = read_text('x y\nNew York 1 5\n"Ward 7" 2 3\nUtah 4 1\n')
    assert (actual.labels, actual.names, actual.values[0]) == (
        ["New York", "Ward 7", "Utah"],
        ("x", "y"),
        [1, 5],
    )
    assert read_text("town\tx\nWard 7\t1 234\nWard 8\t2 345\n").values == [[1234], [2345]]


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("", ("X1", "X2")),
        ("A title\n", ("X1", "X2")),
        ("town,2019,2020\n", ("2019", "2020")),
        (",GDP,GDP\ntown,2019,2020\n", ("2019", "2020")),
        ("town,Men,Women\n,age,age\n", ("Men", "Women")),
        ("town,size,Rates\n,,death\n", ("size", "Rates")),
        ("a,b\n", ("a", "b")),
    ],
)
def test_header_is_detected(read_text, header, names):
    actual = read_text(header + BODY)
    assert (actual.names, actual.values, actual.labels) == (names, VALUES, list("PQRST"))
    assert ("No header" in actual.notes) == (names[0] == "X1")


def test_merged_headings_complete_the_names(read_text):
    header = "town,Men,,Women,\n,age,pay,age,pay\n甲,(1),(2),(3),(4)\n"
    actual = read_text(header + "P,1.5,20,3,4\nQ,2,10,5,1\nR,4,45,2,2\n")
    assert actual.names == ("Men age", "Men pay", "Women age", "Women pay")
    assert (actual.key_labels, actual.labels) == (("town",), list("PQR"))


def test_ambiguous_numeric_header_requires_header(read_text):
    spectra = CLEAN.replace("town,a,b", "spot,400,410")
    with pytest.raises(ValueError, match="`header=1` or `header=0`"):
        read_text(spectra)
    assert (
        read_text(spectra, label="spot").names
        == read_text(spectra, header=1).names
        == ("400", "410")
    )
    assert read_text(spectra, header=0).values[0] == [400, 410]
    assert read_text("1.5,20\n2,10\n4,45\n", columns=[0, 1]).values == VALUES[:3]


@pytest.mark.parametrize(
    "first",
    [
        ("n", 1, 2, 3, 4, 5),
        ("when", 1990, 1995, 2000, 2010, 2011),
        ("ID", "007", 3, 9, 4, 1),
        ("pupil_id", 8, 3, 9, 4, 1),
        ("n", 71, 72, 73, 74, 75),
        ("day", *(f"2020-01-0{i}" for i in range(1, 6))),
    ],
)
def test_numbers_can_be_labels(read_text, first):
    actual = read_text(replace_labels(*first))
    assert (actual.labels, actual.values) == (list(map(str, first[1:])), VALUES)


def test_leading_variable_is_not_a_label(read_text):
    actual = read_text(replace_labels("size", 5, 3, 9, 4, 1))
    assert (actual.key_labels, actual.labels, actual.names) == ((), None, ("size", "a", "b"))
    assert read_text(replace_labels("NO", 0.5, 3, 9, 4, 1)).names == ("NO", "a", "b")


@pytest.mark.parametrize(
    ("content", "notes"),
    [
        (append_column("row", 1, 2, 3, 4, 5), "'row' is not a variable: it only numbers the rows"),
        (
            replace_labels("序号,town", "1,P", "2,Q", "3,R", "4,S", "5,T"),
            "'序号' is not a variable: it only numbers the rows",
        ),
        (
            append_column("zone", "east", "", "west", "", "east"),
            "'zone' is not a variable: it holds text",
        ),
        (
            append_column("股票代码", 600001, 2, 300750, 9, 41),
            "'股票代码' is not a variable: it holds codes",
        ),
        (CLEAN.replace("P,", "Average,3.5,31\nP,"), "row 2, 'Average'"),
        (CLEAN.replace("S,", "All,17.5,155\nS,"), "row 5, 'All'"),
        (CLEAN + "World,17.5,33\n", "row 7, 'World'"),
        (CLEAN + "Total,17.5,155\n", "row 7, 'Total'"),
        (CLEAN + "平均值,3.5,31\n标准差,2.2,\n", "row 8, '标准差'"),
        (CLEAN + "Source: a survey, 2020\nwith more\n", "Skipped footnotes: row 7-8"),
        (CLEAN + ",,\nA survey,,\n", "Skipped footnotes: row 8"),
    ],
)
def test_excluded_rows_and_columns_are_noted(read_text, content, notes):
    actual = read_text(content, block_bytes=None)
    assert (actual.values, actual.labels) == (VALUES, list("PQRST"))
    assert notes in actual.notes


def test_excluded_summary_warns_once(tmp_path):
    (path := tmp_path / "x.csv").write_text(CLEAN + "Total,17.5,155\n")
    with pytest.warns(xpca.ReadingWarning, match="row 7, 'Total'") as caught:
        assert xpca.fit(path, columns=["a", "b"], method="svd").n_samples == 5
    assert len(caught) == 1


def test_label_column_can_be_last(read_text):
    assert read_text("a,b,town\n1,2,P\n3,5,Q\n4,1,R\n").labels == list("PQR")
    actual = read_text("a,b,\n1.5,20,P\n2,10\n4,45,R\n", label="")
    assert (actual.labels, actual.values) == (["P", "", "R"], VALUES[:3])


def test_options_override_detection(read_text):
    years = replace_labels("when", 1990, 1991, 1992, 1993, 1994)
    assert read_text(years, columns=["b", "when"]).values[0] == [20, 1990]
    assert read_text(years, label="b").labels == ["20", "10", "45", "30", "50"]
    content = CLEAN.replace("R,", "全国,9,9\nR,")
    assert read_text(content, skip=[4]).values == VALUES
    assert read_text(content, keep=[4]).labels[2] == "全国"
    assert read_text(CLEAN + "Total,17.5,155\n", keep=7).labels[-1] == "Total"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (bytes(range(256)), "does not look like text"),
        (CLEAN.replace("b", "a"), "more than one column 'a': columns 2 and 3"),
        (
            CLEAN.replace("45", ""),
            r"(?s)'b': empty, first in line 4 \('R'\).*`skip=\[4\]`.*`missing=",
        ),
        (CLEAN.replace("1.5,20", ","), "empty, first in line 2"),
        (CLEAN.replace("1.5,20", "n/a,n/a"), "'n/a'.* first in line 2"),
        (CLEAN.replace("1.5,20", "1.5a,20b"), "'1.5a'.* first in line 2"),
        (CLEAN + "U,,\n", "empty, first in line 7"),
        (CLEAN.replace("45", "nan"), "'nan'.* first in line 4"),
        (CLEAN.replace("45", "4_5"), "'4_5'.* first in line 4"),
        (CLEAN.replace("45", '"1,234"'), "(?s)'1,234', first in line 4.*does not determine"),
        (CLEAN.replace("45", '"4,5"'), "(?s)line 4.* decimal separator"),
        (CLEAN.replace("45", "45%"), "(?s)line 4.* percent sign"),
        (CLEAN.replace("45", "1,234"), "Line 4 has 4 cells"),
        (CLEAN + "Total,9,9\n", r"Line 7 is labeled 'Total'.*`skip=\[7\]`.*`keep=\[7\]`"),
        (CLEAN + "Region,17.5,155\n", "Line 7 is the total"),
        (CLEAN + ",3.5,31\n", "Line 7 is the mean"),
        (CLEAN + "\n" + CLEAN, "Line 8 is labeled 'town'"),
        (replace_labels("size", 5, 3, "9x", 4, 1), "'size': '9x', first in line 4"),
        (append_column("mass", *(f"{i} kg" for i in range(5))), "'mass': '0 kg'"),
        (CLEAN.replace("a,b", "a,"), "Column 3 has numbers but no name"),
        (CLEAN.replace("P", '"P').replace("R", 'R"'), "quote that ends on line 4"),
        ("town\nP\nQ\n", "no column of numbers"),
    ],
)
def test_malformed_or_ambiguous_table_is_refused(read_text, content, message):
    with pytest.raises(ValueError, match=message):
        read_text(content)


def test_footnote_is_not_a_row_of_missing_values(read_text):
    actual = read_text(CLEAN + "U,,\nNote: a survey,,\n", missing="mean", block_bytes=None)
    assert actual.labels == list("PQRSTU")


def test_unclosed_quote_is_refused(read_text):
    with pytest.raises(ValueError, match="quote"):
        read_text('a,b,town\n1,2,P\n3,5,Q\n4,1,"R\n7,3,S\n8,9,T\n', label="town")


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "hex"},
        {"encoding": "gb"},
        {"decimal": ";"},
        {"delimiter": "ab"},
        {"skip": [0]},
        {"na_values": [None]},
        {"transpose": "no"},
    ],
)
def test_invalid_sheet_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        xpca.Sheet("x.csv", **options)


HEAD = "地区,GDP,人口,收入\n"
ROWS = "北京,361,21,69\n天津,140,13,43\n河北,362,74,27\n"
ROWS += "山西,176,34,25\n辽宁,251,42,32\n吉林,123,24,26\n"
TOTAL = "合计,1413,208,37\n"


def prepend_column(*cells):
    return "\n".join(map("{},{}".format, cells, (HEAD + ROWS).splitlines())) + "\n"


@pytest.mark.parametrize(
    "content",
    [
        *(
            HEAD + subheader + "\n" + ROWS
            for subheader in (
                ",万元/人,人/平方公里,%",
                "单位,亿元,万人,-",
                "unit,bn USD,km2,USD/person",
                ",X1,X2,X3",
                ",2020,2020,2020",
                "1,2,3,4",
            )
        ),
        "单位,亿元,万人,元\n" + HEAD + ROWS,
        "地区,GDP,民生,\n,,人口,收入\n" + ROWS,
        HEAD + ROWS + "合计(亿元),1413,208,37\n",
        prepend_column("序号", 1, 2, 3, 4, 5, 6) + "合计,,1413,208,37\n",
        prepend_column("区域", "华北", "", "", "", "东北", "") + "," + TOTAL,
        prepend_column("Stkcd", "000001", "000002", "000651", "300750", "600519", "601318"),
        prepend_column("月份", *[202010, 202011] * 3),
        (HEAD + ROWS).replace(",", "\N{FULLWIDTH COMMA}"),
        (HEAD + ROWS).replace(",", " ").replace("北京", "北 京").replace("吉林", "吉  林"),
    ],
)
def test_yearbook_layouts_give_the_same_table(read_text, content):
    actual, expected = (
        read_text(content, block_bytes=None),
        read_text(HEAD + ROWS, block_bytes=None),
    )
    assert (actual.names, actual.labels, actual.values) == (
        ("GDP", "人口", "收入"),
        expected.labels,
        expected.values,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (HEAD + first + "\n" + ROWS, "'GDP': .* line 2")
            for first in (
                "西藏,-,-,-",
                "西藏,—,12,--",
                "西藏,<0.1,<0.2,12",
                "Region,GDP,People,Pay",
            )
        ),
        (HEAD + "指标方向,1,-1,1\n" + ROWS, "Line 2 is labeled"),
        (HEAD + ROWS + "*ST康美,5,--,--\n", "'--'.* first in line 8"),
        (HEAD + ROWS + "\n西藏,—,—,—\n", "'—'.* first in line 9"),
        (HEAD + "中国,1413,208,37\n" + ROWS, "Line 2 is the total"),
        (HEAD + ROWS + "\n,235.5,34.67,37\n,107,21.9,17\n", "Line 9 is the mean"),
        (HEAD + ROWS.replace("176", "176①"), "'176①'"),
        ("地区,2019,2020\nP,1,2\nQ,3,5\n地区,2019,2020\nR,4,4\n", "Line 4 is labeled"),
        ("probe,0,6,24\nA,7,1,4\nB,9,5,2\nC,1,1,7\n", "`header=1` or `header=0`"),
        ("n a\nP 4\nQ 6\nSource: 2021\n", "Line 4 is labeled 'Source:'"),
        ("Al 1,5\nBo 2,25\nCy 3,75\n", "commas or spaces"),
        ("n\ta\nP\t1.234\nQ\t987\nR\t1.500\n", "does not determine"),
        (append_column("pay", "-5万", "3万", "3.5万", "1亿", "2万"), "'-5万'"),
    ],
)
def test_doubtful_rows_are_refused(read_text, content, message):
    with pytest.raises(ValueError, match=message):
        read_text(content, block_bytes=None)


@pytest.mark.parametrize(
    ("content", "names", "values"),
    [
        ("firm,a,kind\nA,5,Tier 1\nB,3,Tier 2\nC,4,Tier 1\n", ("a",), [[5], [3], [4]]),
        ("地区 GDP\n北京 1,361\n天津 2,140.5\n", ("GDP",), [[1361], [2140.5]]),
        ("Table 3\nn a\nP 0,4\nQ 0,6\nR 0,3\n", ("a",), [[0.4], [0.6], [0.3]]),
        ("n,a\n=SUM(1),5\nMax,3\nUT,4\n", ("a",), [[5], [3], [4]]),
        ("x\n1,5\n2,5\n3,7\n", ("x",), [[1.5], [2.5], [3.7]]),
        ("n,a,b\nA,1990,2005\nB,1500,3000\n", ("a", "b"), [[1990, 2005], [1500, 3000]]),
        ("n,kind,a\nA,x,7\nB,x,9\n*ST D,y,3\n", ("a",), [[7], [9], [3]]),
        ("5,3,4\n2,2,4\n5,3,1\n", ("X1", "X2", "X3"), [[5, 3, 4], [2, 2, 4], [5, 3, 1]]),
        ("年份,a\n2015,3\n2016,9\n2017,4\n合计,16\n", ("a",), [[3], [9], [4]]),
    ],
)
def test_data_that_resembles_layout_is_kept(read_text, content, names, values):
    actual = read_text(content, block_bytes=None)
    assert (actual.names, actual.values) == (names, values)


def test_excluded_total_is_not_ranked(tmp_path):
    (path := tmp_path / "x.csv").write_text(HEAD + ROWS + TOTAL, "utf-8")
    with pytest.warns(xpca.ReadingWarning, match="合计"):
        assert len(xpca.analyze(path).model.ranking(path)) == 6
