import shutil
import sys
from pathlib import Path

import pytest

from torchstoch.__main__ import main


@pytest.fixture
def cases():
    """The folder of generated files on which version 0.1 went wrong."""
    return Path(__file__).parents[1] / "fixtures" / "cases"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, cases):
    """Runs a command in a folder that has a copy of each case, and returns what it prints."""
    shutil.copytree(cases, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(line, *words):
        monkeypatch.setattr(sys, "argv", ["torchstoch", *line.split(), *words, "--device", "cpu"])
        main()
        return capsys.readouterr().out

    return run
