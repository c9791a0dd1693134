"""Files that are held open by other programs, or have no room to grow."""

from pathlib import Path

import pytest
import torch

import torchstoch
from torchstoch import cli, mcmc
from torchstoch.nn import RBM
from torchstoch.training import fit


@pytest.fixture
def refuse_renames(monkeypatch):
    """Makes the next renames fail as they do on Windows while a virus scanner reads the file."""
    monkeypatch.setattr("torchstoch._storage.files._PAUSES", (0.01, 0.01))
    replace = Path.replace

    def refuse(count):
        refusals = iter(range(count))

        def refusing(source, target):
            if next(refusals, None) is not None:
                raise PermissionError(13, "Access is denied", str(source))
            return replace(source, target)

        monkeypatch.setattr(Path, "replace", refusing)

    return refuse


def train(path):
    torch.manual_seed(0)
    rbm = RBM(6, 3)
    fit(rbm, torch.rand(50, 6), epochs=3, weight_decay=0, checkpoint=path, backend="torch", progress=False)
    return rbm.weight


def sample(path):
    torch.manual_seed(0)
    normal = torch.distributions.Normal(0, 1)
    return mcmc.sample(normal.log_prob, torch.randn(64), warmup=100, draws=200, checkpoint=path, progress=False).draws


@pytest.mark.parametrize("job", [train, sample])
@pytest.mark.parametrize(("refusals", "message"), [(1, "only after a wait"), (3, "out of date, and the run goes on")])
def test_a_run_outlives_a_refused_rename(tmp_path, refuse_renames, job, refusals, message):
    expected = job(None)
    refuse_renames(refusals)
    with pytest.warns(UserWarning, match=message):
        assert torch.equal(job(tmp_path / "run.pt"), expected)
    assert [path.name for path in tmp_path.iterdir()] == ["run.pt"]
    assert torch.equal(job(tmp_path / "run.pt"), expected)


def test_a_model_that_cannot_be_replaced_is_an_error_and_stays_whole(tmp_path, refuse_renames):
    torchstoch.save(RBM(6, 3), path := tmp_path / "model.pt")
    refuse_renames(100)
    with pytest.raises(PermissionError, match=r"model\.pt could not be replaced; close any program"):
        torchstoch.save(RBM(5, 2), path)
    assert torchstoch.load(path).sizes == (6, 3)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: torchstoch.save(RBM(200, 100), path),
        lambda path: cli.write_weights(path, RBM(200, 100)),
        lambda path: cli.write_metrics(path.parent, {"curve": list(range(5000))}),
    ],
    ids=["model", "weights", "metrics"],
)
@pytest.mark.parametrize("limit", [10, 20_000])
def test_a_file_size_limit_gets_one_line_and_spares_the_old_file(tmp_path, file_size_limit, write, limit):
    (path := tmp_path / "metrics.json").write_bytes(b"old")
    message = r"^error: .*metrics\.json could not be written \(File too large\)$"
    with pytest.raises(SystemExit, match=message), file_size_limit(limit):
        cli.run(lambda: write(path))
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]
