"""Bars in terminals and in logs."""

import io
import itertools
import sys
from pathlib import Path

import pytest
import torch

from torchstoch import _progress, cli
from torchstoch._progress import Bar, say
from torchstoch.nn import RBM
from torchstoch.training import fit

ROOT = Path(__file__).parents[2]


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def test_a_log_of_a_fit_has_one_whole_line(capsys):
    fit(RBM(6, 3), torch.rand(200, 6), epochs=3, weight_decay=0, backend="torch")
    log = capsys.readouterr().err
    assert log.startswith("layer 1: 100% ")
    assert log.endswith("]\n")
    assert "\r" not in log


def test_an_hour_of_nested_bars_leaves_a_few_plain_lines(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(_progress, "monotonic", lambda: now)
    with Bar(desc="outer", total=3600, mininterval=0, miniters=1) as bar:
        for now in range(3600):
            list(cli.progress(range(2), "inner"))
            bar.update()
            if now == 100:
                say("a remark")
    log = capsys.readouterr().err
    lines = log.split("\n")[:-1]
    assert 10 < len(lines) < 20
    assert all(line.isprintable() and line.isascii() for line in lines)
    assert [word for word, _ in itertools.groupby(line.split()[0] for line in lines)] == ["outer:", "a", "outer:"]
    assert "3600/3600" in lines[-1]


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_a_screen_gets_a_bar_that_redraws(monkeypatch, kind):
    monkeypatch.setattr(sys, "stderr", screen := kind())
    list(Bar(range(5), mininterval=0, miniters=1))
    assert screen.getvalue().count("\r") >= 5


def test_a_program_without_a_console_runs(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    say("a remark")
    assert list(Bar(range(3))) == [0, 1, 2]


def test_all_bars_are_the_librarys_own():
    paths = [*ROOT.glob("torchstoch/**/*.py"), *ROOT.glob("recipes/*.py")]
    assert [path.name for path in paths if b"tqdm" in path.read_bytes()] == ["_progress.py"]
