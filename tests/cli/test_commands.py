import json
import os
import sys

import numpy as np
import pandas as pd
import pytest

from tests.libraries import assert_close
from tests.references import STATES, compute_reference, run_python
from xpca._cli.main import build_parser, main


@pytest.mark.slow
def test_json_matches_reference():
    process = run_python("-m", "xpca", "analyze", STATES, "--flip", "Illiteracy, Murder", "--json")
    actual = json.loads(process.stdout)
    values = np.loadtxt(STATES, delimiter=",", skiprows=1, usecols=range(1, 8))
    expected = compute_reference(values * [1, -1, 1, -1, 1, 1, 1])
    assert (actual["labels"][1], actual["features"][0], actual["n_components"]) == (
        "Alaska",
        "Income",
        4,
    )
    assert_close(actual["eigenvalues"], expected.eigenvalues)
    assert_close(actual["loadings"], (expected.components.T * np.sqrt(expected.eigenvalues))[:, :4])
    assert_close(actual["scores"], expected.scores[:, :4])
    assert_close(actual["composite"], expected.composite(4))
    assert actual["ranking"] == (np.argsort(np.argsort(-expected.composite(4))) + 1).tolist()
    assert "50 rows, 7 variables; row labels are from column 'State'" in process.stderr


def test_text_shows_rates_loadings_and_ranking(capsys):
    assert (
        main(["analyze", str(STATES), "--flip", "Illiteracy", "--flip", "Murder", "-k", "4"]) == 0
    )
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["PC1", "3.5579", "50.83%", "50.83%", "*"] in rows
    assert ["Murder", "(flipped)", "0.8268"] in [row[:3] for row in rows]
    assert ["Alaska", "1", "2.1941"] in [row[:3] for row in rows]


def test_options_reach_the_fit(capsys):
    arguments = "--columns Frost,Income,Area --scale minmax --sign max -k all --json"
    assert main(["analyze", str(STATES), *arguments.split()]) == 0
    values = np.loadtxt(STATES, delimiter=",", skiprows=1, usecols=(6, 1, 7))
    actual = json.loads(capsys.readouterr().out)
    assert_close(
        actual["eigenvalues"], compute_reference(values, np.ptp(values, axis=0)).eigenvalues
    )
    assert all(max(row, key=abs) > 0 for row in actual["components"])


@pytest.mark.slow
def test_long_tables_are_truncated_and_control_characters_escaped(tmp_path, capsys, rng):
    rows = [f"北京\x1b[2J{i},{a},{b},1" for i, (a, b) in enumerate(rng.random((500, 2)))]
    path = tmp_path / "long.csv"
    path.write_text("\n".join(["name,a,b,same", *rows]), encoding="utf-8")
    assert main(["analyze", str(path)]) == 0
    out, err = capsys.readouterr()
    assert out.count("北京\\x1b[2J") == 110  # the ranking and the standardized data
    assert "Warning: Column 'same' is constant" in err
    ascii_process = run_python(
        "-m", "xpca", "analyze", path, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert "\\u5317" in ascii_process.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.csv"], "Cannot read nowhere.csv"),
        ([STATES, "--flip", "Murdr"], "--flip: column 'Murdr' not found. Did you mean 'Murder'?"),
        ([STATES, "--label", "state"], "Did you mean 'State'?"),
        ([STATES, "--reverse-components", "5"], "Keep more with -k 5."),
        ([STATES, "--figures", STATES], "is a file"),
        ([STATES, "--scores", "scores.xlsx"], "--scores must end in .csv"),
        ([STATES, "-k", "9"], "7"),
        ([STATES, "-k", "85%"], "-k"),
    ],
)
def test_user_error_gives_one_message_and_status_2(capsys, arguments, message):
    assert main(["analyze", *map(str, arguments)]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.slow
def test_info_gives_the_reason_for_an_unavailable_backend(tmp_path):
    (tmp_path / "cupy.py").write_text("raise RuntimeError('no driver')")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    process = run_python("-m", "xpca", "info", env=os.environ | {"PYTHONPATH": path})
    lines = {line.split()[0]: line for line in process.stdout.splitlines() if line}
    assert lines["numpy"].split()[1:3] == ["available", f"{np.__version__},"]
    assert "unavailable" in lines["cupy"]
    assert "no driver" in lines["cupy"]
    assert "not installed" in lines["torch"]


def test_cautions_name_flags(capsys):
    assert main(["analyze", str(STATES), "--flip", "X2\uff0cX4", "--json"]) == 0
    (caution,) = json.loads(capsys.readouterr().out)["cautions"]
    assert caution.endswith("use --reverse-components 3.")


def test_transpose_exclude_and_missing_value_marker(tmp_path, capsys):
    frame = pd.read_csv(STATES, index_col=0)[:12]
    frame.replace({frame.Income.iloc[0]: -999}).T.to_csv(path := tmp_path / "transposed.csv")
    arguments = [
        "--transpose",
        "--exclude",
        "Area",
        "--na-values=-999",
        "--missing",
        "drop",
        "--json",
    ]
    assert main(["analyze", str(path), *arguments]) == 0
    actual = json.loads(capsys.readouterr().out)
    assert actual["labels"] == list(frame.index)
    assert_close(actual["eigenvalues"], compute_reference(frame.to_numpy()[1:, :6]).eigenvalues)


@pytest.mark.slow
def test_command_writes_every_output(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = ["--report", "r.html", "--report", "r.xlsx", "--scores", "s.csv", "--lang", "zh"]
    assert main(["analyze", str(STATES), "--rotate", "--skip", "2-4,9", *outputs]) == 0
    out, err = capsys.readouterr()
    assert "旋转后的载荷" in out
    assert "46 个样本" in err
    assert all(f"已写入 {name}" in err for name in ("r.html", "r.xlsx", "s.csv"))
    assert list(pd.read_csv("s.csv"))[:3] == ["State", "排名", "综合得分"]


@pytest.mark.parametrize("command", ["analyze", "fit", "transform"])
def test_help_describes_every_option(command):
    parser = build_parser()._subparsers._group_actions[0].choices[command]
    assert all(len(action.help.partition("(default")[0]) > 10 for action in parser._actions)
    assert "reading files:" in parser.format_help()
