"""Tables as people save them, and models that remember their columns."""

import gzip

import numpy as np
import pandas as pd
import pytest
import torch

import torchstoch
from torchstoch import tables
from torchstoch.likelihood import log_likelihood
from torchstoch.nn import RBM
from torchstoch.training import fit

ROWS = [f"{['cat', 'dog', 'éel'][n % 3]},{n % 2},{n % 4 + 1},{n * 1.25 if n % 5 else ''}" for n in range(1, 41)]
CLEAN = "\n".join(["pet,tame,stars,kg", *ROWS, ""])


def read(tmp_path, contents, name="pets.csv", **options):
    (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    frame = tables.read(tmp_path / name, **options)
    schema = tables.infer_schema(frame, name=name)
    return schema, schema.encode(frame, name)


def test_each_column_gets_its_kind(tmp_path):
    schema, (values, known) = read(tmp_path, CLEAN)
    lines = ["'pet': 3 categories: 'cat', 'dog', 'éel'", "'tame': binary: 0, 1", "'stars': 4 categories: 1, 2, 3, 4"]
    assert str(schema).splitlines() == [*lines, "'kg': real"]
    assert values[0].tolist() == [1, 1, 1, 1.25]
    assert (~known).nonzero().tolist() == [[row, 3] for row in range(4, 40, 5)]
    assert schema.decode(values[:1]).iloc[0].tolist() == ["dog", 1, 2, 1.25]


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace("\n", "\n\n"), {}),
        (CLEAN.replace("\n", ",\n") + ",,,,\n", {}),
        (CLEAN.replace(",\n", ",NA\n"), {}),
        (CLEAN.replace(",1,", ",1.0,", 3).replace("dog", '"dog"'), {}),
        (CLEAN.replace(",", "\t"), {"name": "pets.TSV"}),
        (CLEAN.replace(",", ";"), {"separator": ";"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (gzip.compress(CLEAN.encode(), mtime=0), {"name": "pets.csv.gz"}),
    ],
    ids=range(11),
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, contents, options):
    (schema, encoded), (clean_schema, clean) = read(tmp_path, contents, **options), read(tmp_path, CLEAN)
    assert schema == clean_schema
    torch.testing.assert_close(encoded, clean, equal_nan=True)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (CLEAN + "cat,1\n", "line 42 of .* has 2 cells, but line 1 has 4"),
        (CLEAN + "cat,1,2,3,4\n", "line 42 of .* has 5 cells"),
        (CLEAN + '"cat,1,2,3\n', "line 42 of .* close its quotes"),
        (CLEAN + CLEAN, "line 42 of .* repeats the header"),
        (CLEAN + 'cat,1,2,"3,5"\n', "line 42, column 'kg' of pets.csv, has '3,5', which is not a finite number"),
        (CLEAN + "cat,1,2,inf\n", "line 42, column 'kg' .* not a finite number"),
        (CLEAN.replace(",", ";"), "semicolons .*--separator ';'"),
        (CLEAN.encode("cp1252"), "give its encoding"),
        (CLEAN.encode("utf-16"), "give its encoding"),
        (CLEAN.partition("\n")[2], "--no-header"),
        (CLEAN.replace("tame", "pet"), "several columns named 'pet'"),
        ("My pets\n" + CLEAN, "remove it if it is a title"),
        ("who,x\n" + "".join(f"user{n},{n % 2}\n" for n in range(3000)), "column 'who' .* 3,000 different .*--drop"),
        (",x\n" + "".join(f"{n},{n % 2}\n" for n in range(100)), "column 'Unnamed: 0' .* as ids"),
        ("", "is empty"),
        ("a,b\n", "no rows"),
    ],
    ids=range(16),
)
def test_a_flawed_file_gets_one_line_with_the_place(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message) as caught:
        read(tmp_path, contents)
    assert "\n" not in str(caught.value)


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("torchstoch._data.reading.tables.MOST_CELLS", 100)
    with pytest.raises(ValueError, match="over the limit of 100 cells"):
        read(tmp_path, CLEAN)


def test_words_for_gaps_among_text_get_a_warning():
    with pytest.warns(UserWarning, match="has 'NA', which is read as a category"):
        schema = tables.infer_schema(pd.DataFrame({"country": ["NA", "ZA", "BW"], "zip": ["01234", "1234", "7"]}))
    assert [column.labels for column in schema.columns] == [("BW", "NA", "ZA"), ("01234", "1234", "7")]


def test_genotypes_in_an_array_are_categories(tmp_path):
    np.save(tmp_path / "genotypes.npy", np.arange(30, dtype=np.uint8).reshape(15, 2) % 3)
    assert str(tables.infer_schema(tables.read(tmp_path / "genotypes.npy"))) == "0, 1: 3 categories: 0, 1, 2"


def test_formulas_stay_text_and_are_read_back(tmp_path):
    frame = pd.DataFrame({"=A1": ["=1+1", "@x", "-y", "-"], "n": [-1.5, 2, 3.25, 4]})
    tables.write(frame, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "'=A1,n\n'=1+1,-1.5\n'@x,2.0\n'-y,3.25\n-,4.0\n"
    schema = tables.infer_schema(frame)
    torch.testing.assert_close(schema.encode(tables.read(tmp_path / "out.csv")), schema.encode(frame))


def test_a_saved_model_takes_frames_by_name_and_in_their_labels(tmp_path):
    (tmp_path / "pets.csv").write_text(CLEAN, "utf-8")
    frame = pd.read_csv(tmp_path / "pets.csv")
    fit(model := tables.build_model(frame, 4), frame, epochs=20, progress=False)
    torchstoch.save(model, tmp_path / "model.pt")
    model = torchstoch.load(tmp_path / "model.pt")
    shuffled = tables.read(tmp_path / "pets.csv").iloc[:, ::-1].assign(note="x")
    assert torch.equal(*(log_likelihood(model, each, seed=0).per_example for each in (frame, shuffled)))
    assert torch.equal(*(model.impute(each, steps=4, seed=0).mean for each in (frame, shuffled)))
    with pytest.raises(ValueError, match="line 4, column 'pet' of data, has 'yak', which the model does not know"):
        log_likelihood(model, shuffled.replace("cat", "yak"))
    with pytest.raises(ValueError, match="lacks the columns 'kg'"):
        log_likelihood(model, frame.rename(columns={"kg": "weight"}))


def test_a_plain_model_remembers_the_columns_of_its_frame():
    frame = pd.DataFrame({"a": [True, False] * 5, "b": pd.array([0, 0, 0, 1, None] * 2, "Int64")})
    fit(rbm := RBM(2, 3), frame, epochs=50, progress=False)
    assert torch.equal(rbm(frame[["b", "a"]][:4]), rbm(torch.tensor([[1, 0], [0, 0], [1, 0], [0, 1]])))


@pytest.mark.parametrize("odd", ["KÖLN", "Köln.", "Ko\u0308ln", "\uff2böln"])
def test_categories_that_look_alike_get_a_warning(odd):
    with pytest.warns(UserWarning, match="'city'.*spell them alike"):
        tables.infer_schema(pd.DataFrame({"city": ["Köln", "Oslo", odd] * 5}))


def test_a_row_of_totals_gets_a_warning():
    with pytest.warns(UserWarning, match="begins with 'Total'"):
        tables.infer_schema(pd.DataFrame({"city": [*["Köln", "Oslo"] * 5, "Total"], "pay": [*range(10), 45]}))


def test_numbers_with_spaces_for_thousands_are_named_as_such():
    with pytest.raises(ValueError, match=r"'1 000\.5'"):
        tables.infer_schema(pd.DataFrame({"pay": [f"1 {each:03}.5" for each in range(30)]}))
