import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tqdm.auto  # noqa: F401 (imported before IPython is replaced)

import xpca
from xpca._lib import progress


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("delay", [0, 60])
def test_bar_is_shown_only_for_slow_work_on_a_terminal(capsys, monkeypatch, is_terminal, delay):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    for data, expected_text in (np.eye(3), "100%"), (iter([np.eye(3)]), "3.00 rows"):
        xpca.fit(data, progress=True)
        stdout, stderr = capsys.readouterr()
        assert stdout == ""
        if is_terminal and delay == 0:
            assert expected_text in stderr
            assert stderr.split("\r")[-2].isspace()  # the bar is cleared on exit
        else:
            assert stderr == ""


def test_each_pass_gets_a_bar_in_a_notebook(capsys, monkeypatch):
    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with progress.open_progress(True) as report_progress:
        report_progress(100, 100)
        report_progress(25, 100)
    stderr = capsys.readouterr().err
    assert stderr.index("100%") < stderr.index(" 25%")


def test_invalid_progress_argument_is_rejected():
    with pytest.raises(TypeError, match=r"`progress` must be .* got 'yes'"):
        xpca.fit(np.eye(3), progress="yes")
