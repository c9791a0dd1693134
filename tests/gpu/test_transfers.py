"""Copies from the simulated device to the host."""

import torch

import torchstoch
from torchstoch._transfers import fetch
from torchstoch.nn import DBN


def test_a_tree_comes_whole_with_one_wait_for_each_dtype(gpu):
    def tree(device):
        table = torch.arange(6.0, device=device).view(2, 3)
        return {"a": [table.T, table[0, 1], table[:0]], "b": {"flags": table > 2, "host": torch.ones(2)}, "c": None}

    on_device = tree("cuda")
    gpu.reset_counts()
    fetched = fetch(on_device)
    assert gpu.waits == 2
    torch.testing.assert_close(fetched, tree("cpu"), rtol=0, atol=0)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in fetched["a"])
    fetched["b"]["host"].zero_()
    assert on_device["b"]["host"].all()


def test_large_tensors_are_not_joined_on_the_device(gpu):
    large = [torch.ones(2**19, device="cuda") for _ in range(3)]
    gpu.reset_counts()
    assert all(each.is_cpu and each.all() for each in fetch(large))
    assert gpu.launches == gpu.waits == 3


def test_saving_a_model_waits_once(gpu, tmp_path):
    dbn = DBN([6, 5, 4, 3], device="cuda")
    gpu.reset_counts()
    torchstoch.save(dbn, tmp_path / "model.pt")
    assert gpu.waits == 1
    torch.testing.assert_close(torchstoch.load(tmp_path / "model.pt").state_dict(), dbn.cpu().state_dict())
