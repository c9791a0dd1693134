"""The commands train, sample, score, impute and scan, from file to file."""

import csv
import json
import re
import warnings
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from enumeration import randomised
from matplotlib.image import imread

import torchstoch
from torchstoch import alignments, cli, tables
from torchstoch._commands import train
from torchstoch._data.columns.cells import Options
from torchstoch._data.reading.tables import TableFile
from torchstoch.likelihood import log_likelihood

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BRIEFLY = "--hidden 4 --epochs 1"
AWKWARD = ["id", "phone"]


def untrained(path, **options):
    """Save a model of a file's columns as model.pt."""
    schema = alignments.read(path).schema if alignments.is_alignment(path) else None
    model = tables.build_model(schema or tables.infer_schema(tables.read(path), **options), 3)
    torchstoch.save(randomised(model, scale=0.3), "model.pt")
    return model


def rows_of(path, **options):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **options))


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
    command = "train", "people.csv", "--out", "model", "--drop", "id", "--hidden", "8", "--epochs", "150"
    assert "'pay': real" in (printed := run(*command))
    metrics = json.loads(Path("model/metrics.json").read_text())
    assert metrics["held_out_log_likelihood"] > metrics["independent_log_likelihood"] + 1
    assert run(*command, "--resume") == printed
    assert all(imread(f"model/{picture}")[..., :3].std() > 0.01 for picture in train.PICTURES)

    run("sample", "model/model.pt", "--count", "300", "--out", "out")
    samples = pd.read_csv("out/samples.csv")
    assert set(samples["job"]) == {"'=1+1", "nurse", "pilot"}
    assert ((samples["job"] == "pilot") == (samples["flies"] == "yes")).all()
    run("sample model/model.pt --given job=nurse --count 300 --out nurses")
    nurses = pd.read_csv("nurses/samples.csv")
    assert (len(nurses), set(nurses["job"])) == (300, {"nurse"})
    assert nurses["pay"].median() == pytest.approx(50_000, abs=1500)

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


def test_a_command_gives_a_warning_as_one_line(capsys):
    cli.run(lambda: print(warnings.formatwarning("look", UserWarning, __file__, 1), end=""))
    assert capsys.readouterr().out == "warning: look\n"
    assert "UserWarning" in warnings.formatwarning("look", UserWarning, __file__, 1)


@pytest.mark.parametrize(("command", "result"), [("score", "scores"), ("impute", "imputed"), ("sample", "samples")])
def test_no_command_replaces_an_input_or_a_result_unasked(run, command, result):
    untrained("r-na.csv")
    path = Path(f"own/{result}.csv")
    path.parent.mkdir()
    path.write_bytes(before := Path("model.pt" if command == "sample" else "r-na.csv").read_bytes())
    Path("link.csv").hardlink_to(path)
    for name in path, "link.csv":
        with pytest.raises(SystemExit, match=f"{result}.csv is an input"):
            run(
                f"sample {name}" if command == "sample" else f"{command} model.pt {name}", "--out", "own", "--overwrite"
            )
    line = f"{command} model.pt {'r-na.csv' * (command != 'sample')} --out own"
    with pytest.raises(SystemExit, match="exists already; add --overwrite"):
        run(line)
    assert path.read_bytes() == before
    run(line, "--overwrite")
    assert path.read_bytes() != before


@pytest.mark.parametrize("line", ["sample model.pt --count 30", "impute model.pt diverges.csv --draw"])
def test_each_run_draws_anew_and_prints_the_seed_that_repeats_it(run, line):
    untrained("diverges.csv")
    seed = re.search(r"--seed (\d+)", run(f"{line} --out a"))[1]
    run(f"{line} --out b")
    run(f"{line} --out c --seed {seed}")
    first, second, third = (next(Path(out).glob("*.csv")).read_text() for out in "abc")
    assert second != first == third


@pytest.mark.slow
@pytest.mark.parametrize("step", ["fit", "log_partition", "save", "report", "columns_against_data"])
def test_a_kill_after_overwrite_leaves_a_folder_that_resumes(run, monkeypatch, step):
    def kill(*_, **__):
        raise KeyboardInterrupt

    Path("out").mkdir()
    for name in ("model.pt", "metrics.json", train.CHECKPOINT, *train.PICTURES):
        Path("out", name).write_text("old")
    with monkeypatch.context() as patch:
        patch.setattr(train, step, kill)
        with pytest.raises(SystemExit, match="130"):
            run(f"train r-na.csv {BRIEFLY} --out out --overwrite")
    assert not Path("out/metrics.json").exists()
    assert b"old" not in [path.read_bytes() for path in Path("out").iterdir()]
    run(f"train r-na.csv {BRIEFLY} --out out --resume")
    assert json.loads(Path("out/metrics.json").read_text())["sizes"] == list(torchstoch.load("out/model.pt").sizes)


def test_metrics_are_valid_json(tmp_path):
    cli.write_metrics(tmp_path, {"r": [float("nan"), 1.5], "ratio": float("inf")})
    assert json.loads((tmp_path / "metrics.json").read_text()) == {"r": [None, 1.5], "ratio": None}


@pytest.mark.parametrize(
    "name",
    [
        *("none-children.csv", "one-column-gaps.csv", "r-na.csv", "german-thousands.csv", "huge-numbers.csv"),
        *("semicolon-decimal-comma.csv", "title-row.csv", "diverges.csv"),
    ],
)
def test_impute_fills_the_gaps_and_keeps_every_other_cell(run, name):
    untrained(name)
    run(f"impute model.pt {name} --draw --out new")
    separator = ";" if ";" in Path(name).read_text("utf-8") else ","
    before, after = (rows_of(path, delimiter=separator) for path in (name, "new/imputed.csv"))
    start = 2 * (name == "title-row.csv")
    assert before[:start] == after[:start]
    for old, new in zip(before[start:], after[start:], strict=True):
        assert all(b not in ("", "NA") if a in ("", "NA") else a == b for a, b in zip(old or [""], new, strict=True))
    if name == "german-thousands.csv":
        assert all(re.fullmatch(r"\d{3}|[12]\.\d{3}", row[1]) for row in after[1:])
    if name == "huge-numbers.csv":
        assert all(5e18 < float(row[1]) < 15e18 and len(row[1]) < 12 for row in after[1:])


@pytest.mark.parametrize("name", ["awkward-cells.csv", "trailing-empty-rows.csv"])
def test_awkward_cells_come_back_as_they_were_but_for_formulas(run, name):
    untrained("awkward-cells.csv", drop=AWKWARD)
    Path(name).write_bytes(Path(name).read_bytes().removeprefix(b"id"))
    printed = run(f"impute model.pt {name} --out new")
    before, after = rows_of(name), rows_of("new/imputed.csv")
    assert [len(row) for row in after] == [len(row) for row in before]
    changed = {
        (a, b) for old, new in zip(before, after, strict=True) for a, b in zip(old, new, strict=True) if a and a != b
    }
    assert changed == {(cell, f"'{cell}") for cell in ("=SUM(A1)", "=1+1", "=cmd|x")}
    assert after[0][0] == ""
    count = sum(cell.startswith(("'=S", "'=1", "'=c")) for row in after for cell in row)
    assert f"{count} cells that a spreadsheet would run" in printed
    run(f"score model.pt {name} --out new")
    assert len(rows_of("new/scores.csv")) == len(before)


def test_a_workbook_comes_back_as_one(run):
    frame = pd.read_csv("diverges.csv").assign(day=pd.date_range("2021-01-01", periods=100).where(np.arange(100) != 3))
    with pd.ExcelWriter("table.xlsx") as book:
        frame.to_excel(book, index=False, startrow=2, startcol=1)
        book.sheets["Sheet1"]["A1"] = "A title"
    untrained("table.xlsx")
    run("impute model.pt table.xlsx --out new")
    assert openpyxl.load_workbook("new/imputed.xlsx").active["A1"].value == "A title"
    filled = pd.read_excel("new/imputed.xlsx", header=2).iloc[:, 1:]
    assert filled.notna().all(axis=None)
    assert ((filled == frame) | frame.isna()).all(axis=None)


def test_no_formula_of_a_workbook_is_lost_in_silence(run):
    book = openpyxl.Workbook()
    for row in [["a", "b"], *([n % 3, n % 2] for n in range(30)), [1, "=A32*2"]]:
        book.active.append(row)
    book.save("table.xlsx")
    with pytest.warns(UserWarning, match="cell B32 of table.xlsx has a formula with no stored result"):
        file = TableFile.read(Path("table.xlsx"), Options(), None, None)
    with pytest.warns(UserWarning, match="has the results of the 1 formulas in table.xlsx"):
        file.copy(Path("new.xlsx"), {})


def test_a_model_remembers_the_words_for_gaps(run):
    Path("a.csv").write_text("x,y\n" + "".join(f"{n % 40 if n % 10 else -999},{n % 2}\n" for n in range(200)))
    schema = tables.infer_schema(tables.read("a.csv", missing="-999"))
    torchstoch.save(randomised(tables.build_model(schema, 3), scale=0.3), "model.pt")
    assert "20 gaps are filled" in run("impute model.pt a.csv --out new")
    assert "-999" not in Path("new/imputed.csv").read_text()
    run("score model.pt a.csv --out new")
    assert pd.read_csv("new/scores.csv")["gaps"].sum() == 20


def test_truth_values_match_after_a_spreadsheet_has_saved_them(run):
    Path("a.csv").write_text("x,y\n" + "".join(f"{n % 3 == 0},{n % 2}\n" for n in range(60)))
    schema = untrained("a.csv").schema
    Path("b.csv").write_text(Path("a.csv").read_text().replace("True", "TRUE").replace("False", "FALSE") + ",1\n")
    assert schema.encode(tables.read("b.csv")).values[:60].equal(schema.encode(tables.read("a.csv")).values)
    run("impute model.pt b.csv --out new")
    assert rows_of("new/imputed.csv")[-1][0] in ("TRUE", "FALSE")
    run("sample model.pt --count 5 --given x=TRUE --out new")
    assert {row[0] for row in rows_of("new/samples.csv")[1:]} == {"True"}


@pytest.mark.parametrize(
    ("command", "method"),
    [("sample model.pt", "sample"), ("sample model.pt --given x=1", "impute"), ("impute model.pt a.csv", "impute")],
)
def test_commands_take_the_steps_that_warnings_ask_for(run, monkeypatch, command, method):
    Path("a.csv").write_text("x,y\n" + "0,1\n1,0\n1,\n" * 10)
    kind = type(untrained("a.csv"))
    real, steps = getattr(kind, method), []

    def spy(*arguments, **options):
        steps.append(options["steps"])
        return real(*arguments, **options)

    monkeypatch.setattr(kind, method, spy)
    run(f"{command} --steps 7 --out new")
    assert set(steps) == {7}


def test_impute_keeps_insertions_and_letters_that_are_not_in_the_alphabet(run):
    untrained("insertions.a2m")
    run("impute model.pt insertions.a2m --out new")
    before, after = (Path(path).read_text() for path in ("insertions.a2m", "new/imputed.fasta"))
    assert all(letter in before for letter in ("ggs", "U", "X"))
    assert [(a, b in alignments.PROTEIN) for a, b in zip(before, after, strict=True) if a != b] == [("X", True)]


def test_score_takes_an_unseen_category_as_missing(run):
    untrained("r-na.csv")
    Path("new.csv").write_text("smoker,pet\nyes,yak\nyes,\nyes,a\n")
    with pytest.warns(UserWarning, match=r"line 2, column 'pet' of new\.csv, has 'yak'"):
        run("score model.pt new.csv --out new")
    scores = pd.read_csv("new/scores.csv")
    assert scores["gaps"].tolist() == [1, 1, 0]
    assert scores["log_likelihood"][0] == pytest.approx(scores["log_likelihood"][1], abs=0.1)


@pytest.mark.slow
def test_a_trained_model_keeps_log_z_and_nothing_of_a_single_row(run, monkeypatch):
    run("train awkward-cells.csv --hidden 24 --epochs 1 --out out --drop", *AWKWARD)
    frame = pd.read_csv("awkward-cells.csv")
    stored = repr(torch.load("out/model.pt")["schema"]) + Path("out/metrics.json").read_text()
    assert "Unique" not in stored
    numbers = {float(each) for each in re.findall(r"-?\d+\.\d+(?:e[-+]\d+)?", stored)}
    assert not numbers & set(frame["salary"])
    assert not numbers & set((pd.to_datetime(frame["born"]) - pd.Timestamp(0)).dt.days.dropna())

    model = torchstoch.load("out/model.pt")
    monkeypatch.setattr("torchstoch.likelihood._likelihood.stack_log_partition", lambda *_, **__: 1 / 0)
    run("score out/model.pt awkward-cells.csv --out out")
    scores = pd.read_csv("out/scores.csv").query("gaps == 0")["log_likelihood"]
    whole = tables.read("awkward-cells.csv").iloc[scores.index]
    np.testing.assert_allclose(scores, log_likelihood(model, whole).per_example, atol=1e-3)
    with pytest.raises(ZeroDivisionError):
        log_likelihood(model, whole, steps=10)
    model.hidden_bias.data[0] += 1
    with pytest.raises(ZeroDivisionError):
        log_likelihood(model, whole)


def split_of(monkeypatch, line):
    monkeypatch.setattr("sys.argv", ["train", *line.split()])
    return train.split_file(train.parse_arguments())


def test_held_out_rows_shape_nothing_and_have_no_copies_in_training(run, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 4)).round(3), columns=list("abcd")).sample(
        400, replace=True, random_state=0
    )
    frame.to_csv("twice.csv", index=False)
    split = split_of(monkeypatch, "twice.csv")
    is_trained = np.isin(np.arange(400), split.rows)
    assert (~is_trained).sum() == 40
    assert not set(frame.index[is_trained]) & set(frame.index[~is_trained])
    assert split.schema == tables.infer_schema(frame[is_trained]) != tables.infer_schema(frame)


def test_a_column_that_is_known_only_in_held_out_rows_is_refused(run, monkeypatch):
    frame = pd.read_csv("only-in-held-out.csv")
    rows = split_of(monkeypatch, "only-in-held-out.csv --drop x").rows
    frame.assign(x=np.where(np.isin(frame.index, rows), np.nan, 1010 + frame.index / 7)).to_csv("x.csv", index=False)
    with pytest.raises(ValueError, match=r"'x' of x\.csv has 0 values in the rows that are not held out"):
        split_of(monkeypatch, "x.csv")
    untrained("only-in-held-out.csv")
    run("impute model.pt only-in-held-out.csv --out new")
    assert pd.read_csv("new/imputed.csv")["x"].between(1009, 1015).all()


def test_scan_numbers_the_substitutions_as_the_sequence_does(run):
    model = untrained("insertions.a2m")
    Path("wild-type.a2m").write_text(">P1/11-32\nLKKSAggsADEFGHI-YRSTDPQ\n")
    run("scan model.pt wild-type.a2m --out new")
    found = pd.read_csv("new/substitutions.csv", index_col="mutation")
    assert len(found) == 19 * 19
    assert found["effect"].is_monotonic_decreasing
    assert found.loc[["L11W", "A19C", "Y26A"], "site"].tolist() == [1, 6, 14]
    pair = torch.tensor([list(map(alignments.PROTEIN.index, f"LKKSA{each}DEFGHI-YRSTDPQ")) for each in "AC"])
    assert found.loc["A19C", "effect"] == pytest.approx(float(-model.free_energy(pair).detach().diff()), abs=1e-3)


def test_scan_aligns_a_whole_protein_and_refuses_a_stranger(run):
    consensus = "MKWCAHDEFGYIRSTNPQVL"
    model = tables.build_model(alignments.schema_of(20), 2)
    model.visible_bias.data.view(20, 21)[range(20), list(map(alignments.PROTEIN.index, consensus))] = 5
    torchstoch.save(model, "model.pt")
    Path("whole.fasta").write_text(f">whole\nGGG{consensus[:6]}AA{consensus[6:12]}{consensus[14:]}GG\n")
    assert "as gggMKWCAHaaDEFGYI--TNPQVLgg" in run("scan model.pt whole.fasta --out new")
    assert pd.read_csv("new/substitutions.csv", index_col="mutation").loc["T18A", "site"] == 15
    Path("other.fasta").write_text(">other\nEEEEEEEEEEEELLLLLLLLLLLLLLLL\n")
    with pytest.raises(SystemExit, match="is not like the model's family"):
        run("scan model.pt other.fasta --out other")


@pytest.mark.slow
def test_the_defaults_choose_a_width_and_do_not_diverge(run):
    assert "classifier" in run("train diverges.csv --out out")
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics["sizes"] == [5, 32]  # The columns are unrelated, so more units gain nothing.
    assert metrics["held_out_log_likelihood"] > metrics["independent_log_likelihood"] - 0.5
