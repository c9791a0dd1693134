"""The commands train, sample, score and impute, from file to file."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torchstoch import cli
from torchstoch.__main__ import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["torchstoch", *words, "--device", "cpu"])
        main()
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_a_table_goes_through_every_command(run):
    rng = np.random.default_rng(0)
    groups = rng.integers(3, size=1500)
    frame = pd.DataFrame({"id": [f"p{n}" for n in range(1500)], "job": np.array(["=1+1", "nurse", "pilot"])[groups]})
    frame["pay"] = rng.normal(30_000 + 20_000 * groups, 3000).round().astype(int).astype(str)
    frame["flies"] = np.where(groups == 2, "yes", "no")
    with_gaps = frame.assign(job=frame["job"].where(np.arange(1500) % 10 > 0, ""))
    with_gaps.to_csv("people.csv", index=False)
    with pytest.raises(SystemExit, match=r"column 'id' of people.csv has 1,500 different values.*--drop"):
        run("train", "people.csv", "--out", "model")
    train = "train", "people.csv", "--out", "model", "--drop", "id", "--hidden", "8", "--epochs", "150"
    assert "'pay': real" in (printed := run(*train))
    metrics = json.loads(Path("model/metrics.json").read_text())
    assert metrics["held_out_log_likelihood"] > metrics["independent_log_likelihood"] + 1
    assert run(*train, "--resume") == printed

    run("sample", "model/model.pt", "--count", "300", "--out", "out")
    samples = pd.read_csv("out/samples.csv")
    assert set(samples["job"]) == {"'=1+1", "nurse", "pilot"}
    assert ((samples["job"] == "pilot") == (samples["flies"] == "yes")).mean() > 0.9

    Path("new.csv").write_text("flies,who,job,pay\nyes,a,pilot,70000\nyes,b,nurse,30000\n")
    run("score", "model/model.pt", "new.csv", "--out", "out")
    scores = pd.read_csv("out/scores.csv", index_col="who")["log_likelihood"]
    assert scores["a"] > scores["b"] + 3

    run("impute", "model/model.pt", "people.csv", "--out", "out")
    filled = pd.read_csv("out/imputed.csv", dtype=str)
    assert filled.drop(columns="job").equals(frame.drop(columns="job"))
    assert (filled["job"].str.lstrip("'") == frame["job"])[::10].mean() > 0.95


@pytest.mark.slow
def test_an_alignment_goes_through_every_command(run):
    rng = np.random.default_rng(0)
    sequences = ["".join([*rng.choice(list("MKV-"), 5), *rng.choice(["DR", "RD", "CC"])]) for _ in range(600)]
    Path("family.fasta").write_text("".join(f">s{n}\n{each}\n" for n, each in enumerate(sequences)))
    run("train", "family.fasta", "--out", "model", "--hidden", "8", "--epochs", "400")
    run("sample", "model/model.pt", "--count", "200", "--out", "out")
    samples = Path("out/samples.fasta").read_text().split()[1::2]
    assert np.mean([each[5:] in ("DR", "RD", "CC") for each in samples]) > 0.85

    Path("new.fasta").write_text(">good\nMKVMKDR\n>bad\nMKVMKDD\n>unknown\nMKVMKRX\n")
    run("score", "model/model.pt", "new.fasta", "--out", "out")
    scores = pd.read_csv("out/scores.csv", index_col="name")["log_likelihood"]
    assert scores["good"] > scores["bad"] + 2
    run("impute", "model/model.pt", "new.fasta", "--out", "out")
    assert Path("out/imputed.fasta").read_text().split()[-1] == "MKVMKRD"


@pytest.mark.slow
def test_the_contacts_of_a_generated_family_are_found(run_recipe):
    flags = "--sites", "20", "--sequences", "2000", "--hidden", "30", "--epochs", "100"
    assert run_recipe("protein-family", *flags, pictures=["contacts", "logos", "samples"])["contact_precision"] >= 0.8


@pytest.mark.slow
def test_train_names_a_real_column_that_its_samples_miss(run):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"cm": rng.normal(170, 9, 1000), "change": rng.normal(size=1000) * (rng.random(1000) < 0.4)})
    frame.to_csv("people.csv", index=False)
    printed = run("train", "people.csv", "--out", "model", "--hidden", "2", "--epochs", "1")
    assert "the samples of 'change' are not spread" in printed
    assert "the samples of 'cm'" not in printed


def test_a_command_gives_a_warning_as_one_line(capsys):
    cli.run(lambda: print(warnings.formatwarning("look", UserWarning, __file__, 1), end=""))
    assert capsys.readouterr().out == "warning: look\n"
    assert "UserWarning" in warnings.formatwarning("look", UserWarning, __file__, 1)
