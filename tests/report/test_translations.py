import ast
import re
import string

import xpca
from tests.references import ROOT
from tests.report.cases import STATES_FRAME
from xpca._lib.i18n_zh import CHINESE
from xpca._lib.tables import get_display_width


def get_fields(template):
    parts = string.Formatter().parse(template)
    return [(spec, conversion) for _, name, spec, conversion in parts if name is not None]


def test_catalog_has_exactly_the_templates_in_the_source():
    templates = {
        node.args[0].value
        for path in (ROOT / "xpca").rglob("*.py")
        if re.search(r"(make_message|translate)\(", source := path.read_text(encoding="utf-8"))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant)
        if getattr(node.func, "id", "") in ("make_message", "translate")
    }
    assert templates == set(CHINESE)


def test_translations_keep_the_fields_and_argument_names():
    for english, chinese in CHINESE.items():
        assert get_fields(chinese) == get_fields(english)
        assert set(re.findall("`.*?`", chinese)) == set(re.findall("`.*?`", english))


def test_chinese_tables_are_aligned():
    frame = STATES_FRAME.rename(columns={"Income": "人均收入"})
    text = repr(xpca.analyze(frame, lang="zh", rotation="oblimin", clusters=2))
    assert all(term in text for term in ("贡献率", "累计贡献率", "载荷", "综合得分", "总方差解释"))
    rows = text.partition("描述性统计")[2].splitlines()[2:10]
    assert len(set(map(get_display_width, rows))) == 1
