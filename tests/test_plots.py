import numpy as np
import pytest
import torch
from matplotlib.image import imread

from torchstoch import plots


def test_each_picture_lands_in_its_cell():
    pictures = torch.rand(5, 2, 3)
    grid = plots.images(pictures, shape=(2, 3), columns=3).axes[0].images[0].get_array()
    np.testing.assert_array_equal(grid[3:5, 4:7], pictures[4])
    assert grid.mask[3:5, 8:].all()


def test_rows_of_any_length_and_any_title_are_drawn(tmp_path):
    plots.save(plots.images(torch.randn(3, 13), signed=True, title=r"$\bad{ and $5"), tmp_path / "grid.png")
    assert imread(tmp_path / "grid.png").std() > 0


def test_a_history_gets_a_panel_for_each_stage_and_measure():
    first = {"stage": "layer 1", "seconds": 1, "pseudo_likelihood": -3, "validation_pseudo_likelihood": -4}
    joint = {"stage": "joint", "epoch": 1, "seconds": 2, "pseudo_likelihood": -2, "bound": -9}
    panels = plots.history([first | {"epoch": 1}, first | {"epoch": 2}, joint]).axes
    assert [(axes.get_title(), len(axes.lines)) for axes in panels] == [
        ("layer 1", 2),
        ("joint", 1),
        ("joint", 1),
    ]
    assert panels[0].lines[1].get_xydata().tolist() == [[1, -4], [2, -4]]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"shape \(2, 2\) does not hold the 6 values"):
        plots.images(torch.ones(1, 6), shape=(2, 2))
    with pytest.raises(ValueError, match="records is empty"):
        plots.history([])
