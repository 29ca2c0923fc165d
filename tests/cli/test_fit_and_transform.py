import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import ROOT, STATES, compute_reference, make_correlated_data, run_python
from xpca._cli.main import main


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: main([str(STATES) if word == "STATES" else word for word in line.split()])


def test_fit_then_transform_keeps_the_labels(run_command, capsys):
    assert run_command("fit STATES --flip Illiteracy,Murder -o m.npz") == 0
    assert run_command("transform m.npz STATES --composite -o scores.csv") == 0
    out, err = capsys.readouterr()
    assert "keeping 4 of 7" in out
    assert "row labels are from column 'State'" in err
    data, actual = pd.read_csv(STATES, index_col=0), pd.read_csv("scores.csv", index_col=0)
    assert actual.index.equals(data.index)
    assert_close(
        actual["composite"].values, compute_reference(data * [1, -1, 1, -1, 1, 1, 1]).composite(4)
    )


def test_unnamed_columns_are_selected_by_index(run_command, rng):
    values = make_correlated_data(rng, 90, 4)
    np.save("a.npy", values[:40])
    np.save("b.npy", values[40:])
    assert run_command("fit a.npy b.npy --columns 0,2,3 --flip 3 -k 2 -o m.npz --device cpu") == 0
    assert run_command("transform m.npz a.npy b.npy -o scores.npy") == 0
    assert_close(
        np.load("scores.npy"), compute_reference(values[:, [0, 2, 3]] * [1, 1, -1]).scores[:, :2]
    )


def test_fit_accepts_exclude_symbols_and_full_width_commas(run_command):
    assert run_command("fit STATES --exclude Area\uff0cX1 --flip X2,X4 -o m.npz") == 0
    values = pd.read_csv(STATES, index_col=0).iloc[:, 1:6] * [-1, 1, -1, 1, 1]
    model = xpca.load("m.npz")
    assert model.feature_names == tuple(values)
    assert_close(model.components[0], compute_reference(values.to_numpy()).components[0])


def test_weights_and_missing_values(run_command, rng):
    frame = pd.DataFrame(make_correlated_data(rng, 30, 3), columns=list("abc"))
    frame["n"], frame.loc[4, "b"] = rng.integers(1, 4, 30), np.nan
    frame.to_csv("x.csv", index=False)
    assert run_command("fit x.csv --weight n --missing drop --method svd -k 2 -o m.npz") == 0
    assert run_command("transform m.npz x.csv -o s.npy") == 0
    complete, scores = frame.dropna(), np.load("s.npy")
    expected = compute_reference(np.repeat(complete[list("abc")], complete["n"], axis=0)).scores[
        :, :2
    ]
    assert_close(np.repeat(scores[complete.index], complete["n"], axis=0), expected)
    assert np.isnan(scores[4]).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit STATES -o nowhere/m.npz", "Cannot write nowhere"),
        ("fit nowhere.csv -o new.npz", "Cannot read nowhere.csv"),
        ("fit x.npy -o x.npy", "also an input"),
        ("fit STATES -o x.npy", "not an earlier xpca output"),
        ("fit STATES -o new.csv", "suffix of a data file"),
        ("fit x.npy --weight 2 -o m.npz", "no column names"),
        ("fit STATES -k 9 -o m.npz", "7"),
        ("transform x.npy STATES -o s.csv", "not an xpca model"),
        ("transform m.npz x.npy -o s.csv", "has 3 columns, but the model takes 7"),
        ("transform m.npz STATES -o s.txt", "must end in"),
        ("transform m.npz STATES -o more.csv", "not an earlier xpca output"),
        (
            "transform m.npz STATES --label State -o s.npy",
            "--label requires a .parquet or .csv output",
        ),
    ],
)
def test_user_error_gives_one_message_and_changes_no_file(
    run_command, capsys, tmp_path, arguments, message
):
    np.save("x.npy", np.eye(3))
    (tmp_path / "more.csv").write_bytes(STATES.read_bytes())
    run_command("fit STATES -o m.npz")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    capsys.readouterr()
    assert run_command(arguments) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_missing_extra_gives_the_install_command(tmp_path):
    pd.DataFrame(np.eye(3)).to_parquet(tmp_path / "x.parquet")
    script = "import sys; sys.modules['pyarrow'] = None; from xpca._cli.main import main; main()"
    process = run_python("-c", script, "fit", tmp_path / "x.parquet", "-o", tmp_path / "m.npz")
    assert 'pip install ".[cli]"' in process.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and signals")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_the_command_and_leaves_no_output(tmp_path, rng, signal_number):
    xpca.fit(make_correlated_data(rng, 99, 64), 1).save(model := tmp_path / "m.npz")
    np.lib.format.open_memmap(path := tmp_path / "x.npy", "w+", float, (2**30, 64))  # 512 GiB
    script = (  # A background process ignores SIGINT by default.
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "runpy.run_module('xpca', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "transform", model, path, "-o", tmp_path / "s.npy"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE) as child:
        try:
            while not any(os.path.getsize(part) > 10**5 for part in tmp_path.glob(".*")):
                assert child.poll() is None
                time.sleep(0.01)
            child.send_signal(signal_number)
            assert (child.communicate(timeout=60)[1], child.returncode) == (
                b"",
                128 + signal_number,
            )
        finally:
            child.kill()
            path.unlink()
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.slow
def test_small_files_do_not_import_numba(tmp_path, rng):
    pytest.importorskip("numba")
    np.save(rows := tmp_path / "x.npy", rng.standard_normal((50_000, 8)))
    script = (
        "import sys, xpca; from xpca._cli.main import main; rows, model, out = sys.argv[1:];"
        "main(['fit', rows, '-o', model]); main(['transform', model, rows, '-o', out]);"
        "print('numba' in sys.modules, xpca.fit(rows).plan.accumulate)"
    )
    process = run_python("-c", script, rows, tmp_path / "m.npz", out := tmp_path / "scores.npy")
    assert process.stdout.split()[-2:] == ["False", "numba"]
    assert_close(np.load(out), xpca.fit(rows).transform(rows))
