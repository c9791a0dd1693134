import os
import pickle

import pytest
import torch
from enumeration import randomised
from torch.utils.serialization import config

import torchstoch
from torchstoch.nn import DBN, RBM


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.pt"
    torchstoch.save(RBM(60, 50), path)
    return path


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("make", [lambda: RBM(5, 3), lambda: DBN([5, 3]), lambda: DBN([5, 4, 3, 2])])
def test_a_round_trip_is_exact(tmp_path, make, dtype):
    model, path = randomised(make()).to(dtype), tmp_path / "new folder" / "módel.pt"
    torchstoch.save(model, str(path))
    random_state = torch.get_rng_state()
    loaded = torchstoch.load(path)
    assert repr(loaded) == repr(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.load(path, weights_only=True)["version"] == 3


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        torchstoch.save(RBM(2, 2), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


def edit(**changes):
    return lambda path: torch.save(torch.load(path) | changes, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut off"),
        (lambda path: path.write_bytes(b""), "cut off"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "not a torchstoch file"),
        (flip_a_bit, "fails its checksum"),
        (lambda path: torch.save(RBM(2, 2).state_dict(), path), "use model.load_state_dict"),
        (edit(version=4), "format version 4.*upgrade"),
        (edit(sizes=[10**6, 10**6]), "do not fit"),
        (edit(kind="VAE"), "do not fit"),
        (edit(parameters={}), "do not fit"),
    ],
)
def test_bad_files_are_named_with_the_cause(path, damage, message):
    damage(path)
    with pytest.raises(ValueError, match=f"model.pt .*{message}"):
        torchstoch.load(path)


@pytest.mark.parametrize("setting", [{"load.mmap": True}, {"save.compute_crc32": False}], ids=str)
def test_pytorchs_settings_neither_spoil_a_file_nor_hide_its_damage(path, setting):
    model, contents = torchstoch.load(path), torch.load(path)
    with config.patch(setting):
        torch.save(contents, path)  # Written under the setting, as earlier releases did.
        torch.testing.assert_close(torchstoch.load(path).state_dict(), model.state_dict())
        torchstoch.save(model, path)
        torch.testing.assert_close(torchstoch.load(path).state_dict(), model.state_dict())
        flip_a_bit(path)
        with pytest.raises(ValueError, match="fails its checksum"):
            torchstoch.load(path)


def test_no_code_runs_on_loading(path):
    marker = path.parent / "marker"

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    torch.save(MakesAFolder(), path)
    with pytest.raises(ValueError, match="not a torchstoch file"):
        torchstoch.load(path)
    assert not marker.exists()


def test_only_models_are_saved(path):
    with pytest.raises(ValueError, match="must be an RBM, a DBN or a SigmoidBeliefNet, got PosixPath"):
        torchstoch.save(path, RBM(2, 2))
    with pytest.raises(ValueError, match="is a folder"):
        torchstoch.save(RBM(2, 2), path.parent)


def test_a_subclass_with_more_state_is_refused_before_it_is_written(tmp_path):
    rbm = RBM(4, 3)
    rbm.register_buffer("temperature", torch.ones(1))
    with pytest.raises(ValueError, match="differs from a plain RBM in temperature"):
        torchstoch.save(rbm, tmp_path / "rbm.pt")
    assert not list(tmp_path.iterdir())
