import bz2
import codecs
import gzip

import pytest

LINES = [f"{label} 1:{label * (1 + index % 3)} 4:0.{index}" for index, label in enumerate([1, -1] * 10)]


@pytest.mark.slow
def test_averaging_helps_pegasos_on_mnist(run_recipe):
    metrics = run_recipe("pegasos", "--epochs", "2", pictures=["pegasos"])
    assert (
        metrics["default steps, averaged"]["objective"]
        < metrics["Pegasos, averaged"]["objective"]
        < metrics["Pegasos"]["objective"]
    )


@pytest.mark.parametrize(
    ("name", "ending", "encode"),
    [
        ("data.txt", "\r\n", codecs.BOM_UTF8.__add__),
        ("data.txt", "\r", bytes),
        ("data.txt", " \n\n", bytes),
        ("data.bz2", "\n", bz2.compress),
    ],
)
def test_a_libsvm_file_is_read_as_users_save_it(run_recipe, tmp_path, name, ending, encode):
    (tmp_path / name).write_bytes(encode(ending.join(LINES).encode()))
    metrics = run_recipe("pegasos", "--data", str(tmp_path / name), pictures=["pegasos"])
    assert metrics["default steps, averaged"]["test_error"] == 0


def test_another_encoding_is_named(run_recipe, tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(LINES), "utf-16")
    with pytest.raises(SystemExit, match="in UTF-8"):
        run_recipe("pegasos", "--data", str(tmp_path / "data.txt"), pictures=[])


WHOLE = gzip.compress("\n".join(LINES).encode())


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("cut.gz", WHOLE[:-20], "cut.gz is cut off or damaged"),
        ("flipped.gz", WHOLE[:10] + b"\xff" + WHOLE[11:], "flipped.gz is cut off or damaged"),
        ("plain.gz", LINES[0].encode(), "plain.gz is cut off or damaged"),
        ("plain.bz2", LINES[0].encode(), "plain.bz2 is cut off or damaged"),
        ("wide.txt", "\n".join([*LINES, "1 1000000000:1"]).encode(), "1,000,000,000 columns needs 64 GB"),
        ("wider.txt", "\n".join([*LINES, "1 10000000000:1"]).encode(), "index above 2,147,483,647"),
        ("ids.txt", "\n".join(f"{label} 1:1" for label in range(50_000)).encode(), "40,000 different labels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_fitted_gets_one_line(run_recipe, tmp_path, monkeypatch, name, contents, message):
    monkeypatch.setattr("torchstoch.linear._problems.problem.device_memory", lambda _: 16e9)
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        run_recipe("pegasos", "--data", str(tmp_path / name), pictures=[])


@pytest.mark.slow
def test_completion_beats_the_noise(run_recipe):
    metrics = run_recipe("matrix-completion", pictures=["completion"])
    assert metrics["test_rmse"] < metrics["noise"]


@pytest.mark.slow
def test_the_warm_start_saves_iterations(run_recipe):
    iterations = run_recipe("allreduce", "--rows", "10000", pictures=["allreduce"])["iterations"]
    assert iterations["from one AdaGrad pass"][0] < iterations["from zero"][0]


@pytest.mark.slow
def test_each_family_has_its_rate(run_recipe):
    slopes = run_recipe("convergence-rates", pictures=["rates"])["slopes"]
    assert slopes["SVRG"]["gap"] < slopes["gradient descent"]["gap"] < -0.1
    assert (slopes["SGD"]["gap"], slopes["Monte Carlo"]["distance"]) == pytest.approx((-1, -0.5), abs=0.2)
