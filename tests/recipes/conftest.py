import json
import sys

import pytest
from matplotlib.image import imread

from torchstoch.__main__ import main


@pytest.fixture
def run_recipe(tmp_path, monkeypatch):
    """Runs a recipe as the command would, checks that its pictures are not blank, and returns its metrics."""

    def run(name, *flags, pictures):
        monkeypatch.setattr(sys, "argv", ["torchstoch", name, "--out", str(tmp_path), *flags])
        main()
        for picture in pictures:
            assert imread(tmp_path / f"{picture}.png")[..., :3].std() > 0.01
        return json.loads((tmp_path / "metrics.json").read_text())

    return run
