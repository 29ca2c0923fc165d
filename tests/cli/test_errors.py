"""Bad input and a full disk give one message. Only an internal error gives a traceback."""

import sys

import numpy as np
import pandas as pd
import pytest
import scipy.io

import xpca
from tests.references import STATES, run_python
from xpca._cli.errors import replace_arguments_with_flags
from xpca._cli.main import main

FRAME = pd.read_csv(STATES).head(12)
VALUES = FRAME.iloc[:, 1:].to_numpy()
WRITERS = {
    "csv": lambda path: FRAME.to_csv(path, index=False),
    "txt": lambda path: np.savetxt(path, VALUES, fmt="%g"),
    "xlsx": lambda path: FRAME.to_excel(path, index=False),
    "ods": lambda path: FRAME.to_excel(path, index=False),
    "parquet": FRAME.to_parquet,
    "npy": lambda path: np.save(path, VALUES),
    "mat": lambda path: scipy.io.savemat(path, {"x": VALUES}, do_compression=True),
}
FRAGMENTS = [*(bytes([byte]) for byte in b',;\t\n\r" %.-(\0\xff'), b"", b"1e308", b"nan", b"Total"]


def corrupt(content, rng):
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(content) + 1)
        end = start + rng.choice([0, 1, 1, 1, 4, 50, len(content)])
        content = content[:start] + FRAGMENTS[rng.integers(len(FRAGMENTS))] * 2 + content[end:]
    return content


@pytest.mark.slow
@pytest.mark.parametrize("suffix", WRITERS)
def test_corrupted_file_gives_a_result_or_one_message(tmp_path, rng, capsys, suffix):
    for package in "odf", "openpyxl", "pyarrow", "python_calamine":
        pytest.importorskip(package)
    WRITERS[suffix](path := tmp_path / f"x.{suffix}")
    original, statuses = path.read_bytes(), set()
    for _ in range(60):
        path.write_bytes(corrupt(original, rng))
        status = main(["analyze", str(path)])
        out, err = capsys.readouterr()
        assert (status, bool(out), "xpca: " in err) in [(0, True, False), (2, False, True)], err
        statuses.add(status)
    assert 2 in statuses


def test_workbook_with_a_corrupted_member(tmp_path, capsys):
    pytest.importorskip("openpyxl")
    pytest.importorskip("python_calamine")
    WRITERS["xlsx"](path := tmp_path / "x.xlsx")
    name = b"worksheets/sheet1.xml"
    before, _, after = path.read_bytes().partition(name)
    path.write_bytes(before + name + b"\xff" * 40 + after[40:])
    assert main(["analyze", str(path)]) == 2
    assert "damaged" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("name", ["r.html", "r.xlsx", "r.csv"])
def test_full_disk_leaves_the_earlier_output(tmp_path, name):
    pytest.importorskip("xlsxwriter")
    xpca.analyze(FRAME, 1).save(path := tmp_path / name)
    earlier = path.read_bytes()
    script = (
        "import resource, sys, matplotlib.font_manager\n"  # This may write the font cache.
        "sys.dont_write_bytecode = True\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        "from xpca._cli.main import main; sys.exit(main(sys.argv[1:]))"
    )
    option = "--scores" if name == "r.csv" else "--report"
    process = run_python("-c", script, "analyze", STATES, option, path, check=False)
    assert process.returncode == 2
    assert process.stderr.splitlines()[-1].startswith(f"xpca: Cannot write {path}")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [earlier]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use `missing='drop'` or `flip`.", "Use --missing drop or --flip."),
        ("`skip=[5, 6]`, `skip=['Grand total']`", "--skip 5,6, --skip 'Grand total'"),
        ("`transpose=True`, `n_components=2`", "--transpose, -k 2"),
        ("`solver='jacobi'` has no flag", "`solver='jacobi'` has no flag"),
    ],
)
def test_arguments_are_replaced_by_flags(message, expected):
    flags = {"--missing", "--flip", "--skip", "--transpose", "-k"}
    assert replace_arguments_with_flags(message, flags) == expected


@pytest.mark.parametrize("replacement", [np.reshape, np.linalg.inv])
def test_internal_error_is_not_blamed_on_the_user(monkeypatch, capsys, replacement):
    monkeypatch.setattr("xpca._report.results.rank_scores", replacement)
    assert main(["analyze", str(STATES)]) == 1
    err = capsys.readouterr().err
    assert "Traceback" in err
    assert "Internal error" in err
