"""What earlier releases saved goes on. The fixtures are never made again. Those in FOLDER are of version 0.1.0."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optimizers import ALL, loss_of, new_model, outcome, train
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from torchstoch.optim import PostHocAveraging

FOLDER = Path(__file__).parent.parent / "fixtures" / "optimizers-2"


@pytest.fixture
def pickles():
    return torch.load(FOLDER / "pickles.pt", weights_only=False)


@pytest.mark.parametrize("name", ALL)
def test_a_pickled_optimizer_goes_on(name, pickles):
    if name not in pickles["outcomes"]:
        pytest.skip("it is newer than the fixture")
    for swapped in (False, True):
        if (name, swapped) in pickles["runs"]:
            model, optimizer, _ = pickles["runs"][name, swapped]
            if swapped:
                optimizer.train()
            train(model, optimizer, range(12, 16))
            torch.testing.assert_close(outcome(model, optimizer), pickles["outcomes"][name])


@pytest.mark.filterwarnings("error", "ignore:torch.distributed is")
@pytest.mark.parametrize("is_distributed", [False, True])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("name", ["AutoSGD", "Polyak(Adam)", "PostHoc(DecayingSGD)"])
def test_a_state_dict_goes_on_also_as_a_distributed_checkpoint(name, swapped, is_distributed, pickles, tmp_path):
    saved = torch.load(FOLDER / "distributed.pt")[f"{name} {swapped}"]
    model = new_model(seed=1)
    optimizer = ALL[name](model.parameters())
    if is_distributed:
        dcp.save(saved, checkpoint_id=tmp_path)
        saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(saved, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    optimizer.train()
    train(model, optimizer, range(12, 16))
    torch.testing.assert_close(outcome(model, optimizer), pickles["outcomes"][name])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["AutoSGD", "Polyak(Adam)", "PostHoc(DecayingSGD)"])
def test_a_swapped_state_of_version_0_2_goes_on(name, pickles):
    saved = torch.load(FOLDER.parent / "optimizers-3.pt")[name]
    model = new_model(seed=1)
    optimizer = ALL[name](model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    optimizer.train()
    train(model, optimizer, range(12, 16))
    torch.testing.assert_close(outcome(model, optimizer), pickles["outcomes"][name])


@pytest.mark.filterwarnings("error:some of the run's snapshots", "ignore:an average of length")
def test_snapshots_of_format_2_from_two_processes_are_read():
    folder = FOLDER.parent / "post-hoc-2"
    saved = torch.load(folder / "run.pt")
    model = new_model(seed=1)
    inner = torch.optim.Adam([{"params": model[at].parameters()} for at in (0, 2)])
    optimizer = PostHocAveraging(inner, folder=folder, snapshot_every=4)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(loss_of(optimizer.averaged_module(model), 0), saved["loss"])
