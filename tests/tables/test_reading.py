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
    lines = [
        "'pet': 3 categories: 'cat', 'dog', 'éel'",
        "'tame': binary: 0, 1",
        "'stars': 4 ordered values: 1, 2, 3, 4",
    ]
    assert str(schema).splitlines()[:4] == [*lines, "'kg': real, from about 4.0 to 46.0"]
    assert values[0].tolist() == [1, 1, 1, 0]
    assert (~known).nonzero().tolist() == [[row, 3] for row in range(4, 40, 5)]
    assert schema.decode(values[:1]).iloc[0, :3].tolist() == ["dog", 1, 2]


@pytest.mark.parametrize(
    ("contents", "options"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace("\n", "\n\n"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        (CLEAN.replace(",\n", ",NA\n"), {}),
        (CLEAN.replace(",1,", ",1.0,", 3).replace("dog", '"dog"'), {}),
        (CLEAN.replace(",", "\t"), {"name": "pets.TSV"}),
        (CLEAN.replace(",", ";"), {"separator": ";"}),
        (CLEAN.replace(",", ";").replace(".", ","), {}),
        ("sep=|\n" + CLEAN.replace(",", "|"), {}),
        (CLEAN.replace(",", "\t"), {"name": "pets.txt"}),
        (CLEAN.replace(",\n", ",-999\n"), {"missing": ["-999"]}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (gzip.compress(CLEAN.encode(), mtime=0), {"name": "pets.csv.gz"}),
    ],
    ids=range(16),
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
        (CLEAN.replace(",", " ").replace(" \n", " 0\n"), "parted at spaces.*--separator ' '"),
        (CLEAN.encode("cp1252"), "give its encoding"),
        (CLEAN.encode("utf-16"), "give its encoding"),
        (CLEAN.partition("\n")[2], "--no-header"),
        (CLEAN.replace("tame", "pet"), "several columns named 'pet'"),
        (CLEAN.encode("utf-16-le"), "give its encoding"),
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
    monkeypatch.setattr("torchstoch._data.reading.text.MOST_CELLS", 100)
    with pytest.raises(ValueError, match="over the limit of 100 cells"):
        read(tmp_path, CLEAN)


def test_words_for_gaps_among_text_get_a_warning():
    with pytest.warns(UserWarning, match="has 'NA', which is read as a category"):
        schema = tables.infer_schema(
            pd.DataFrame({"country": ["NA", "ZA", "BW"], "zip": ["01234", "1234", "7"]}), keep_rare=True
        )
    assert [column.labels for column in schema.columns] == [("BW", "NA", "ZA"), ("01234", "1234", "7")]


def test_genotypes_in_an_array_keep_their_three_values(tmp_path):
    np.save(tmp_path / "genotypes.npy", np.arange(30, dtype=np.uint8).reshape(15, 2) % 3)
    schema = tables.infer_schema(tables.read(tmp_path / "genotypes.npy"))
    assert str(schema).splitlines()[0] == "0, 1: 3 ordered values: 0, 1, 2"


def test_formulas_stay_text_and_are_read_back(tmp_path):
    frame = pd.DataFrame({"=A1": ["=1+1", "@x", "-SUM(y)", "+44 20"], "n": [-1.5, 2, 3.25, 4]})
    tables.write(frame, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "'=A1,n\n'=1+1,-1.5\n@x,2.0\n'-SUM(y),3.25\n+44 20,4.0\n"
    schema = tables.infer_schema(frame, keep_rare=True)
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
    with pytest.warns(UserWarning, match="line 4, column 'pet' of data, has 'yak', which the model does not know"):
        unseen = log_likelihood(model, shuffled.replace("cat", "yak"), seed=0).per_example
    assert torch.equal(unseen, log_likelihood(model, shuffled.replace("cat", ""), seed=0).per_example)
    with pytest.raises(ValueError, match="lacks the columns 'kg'"):
        log_likelihood(model, frame.rename(columns={"kg": "weight"}))


def test_a_plain_model_remembers_the_columns_of_its_frame():
    frame = pd.DataFrame({"a": [True, False] * 5, "b": pd.array([0, 0, 0, 1, None] * 2, "Int64")})
    fit(rbm := RBM(2, 3), frame, epochs=50, progress=False)
    assert torch.equal(rbm(frame[["b", "a"]][:4]), rbm(torch.tensor([[1, 0], [0, 0], [1, 0], [0, 1]])))


@pytest.mark.parametrize("odd", ["KÖLN", "Köln.", "\uff2böln"])
def test_categories_that_look_alike_get_a_warning(odd):
    with pytest.warns(UserWarning, match="'city'.*spell them alike"):
        tables.infer_schema(pd.DataFrame({"city": ["Köln", "Oslo", odd] * 5}))


def test_accents_match_however_they_are_stored(tmp_path):
    assert read(tmp_path, CLEAN.replace("é", "e\u0301", 5))[0] == read(tmp_path, CLEAN)[0]


def test_a_row_of_totals_gets_a_warning():
    with pytest.warns(UserWarning, match="begins with 'Total'"):
        tables.infer_schema(pd.DataFrame({"city": [*["Köln", "Oslo"] * 5, "Total"], "pay": [*range(10), 45]}))


def test_every_refused_column_is_named_at_once():
    frame = pd.DataFrame({"id": range(50), "x": [0, 1] * 25, "name": [f"p{n}" for n in range(50)], "notes": ""})
    with pytest.raises(ValueError, match=r"column 'id' .* refused too: 'name', 'notes'"):
        tables.infer_schema(frame)


@pytest.mark.parametrize("title", ["My pets\n", "My pets, 2024\n\n", "# pets\n# by me\n", "Pets,,,\n,,,\n"])
def test_a_title_is_skipped_with_a_warning(tmp_path, title):
    with pytest.warns(UserWarning, match="at line 1 looks like a title"):
        assert read(tmp_path, title + CLEAN)[0] == read(tmp_path, CLEAN)[0]


def test_the_case_of_a_padded_title(cases):
    with pytest.warns(UserWarning, match="read from line 3 on, as 'Survey 2024'"):
        frame = tables.read(cases / "title-row.csv")
    assert (frame.columns.tolist(), len(frame)) == (["colour", "shade", "tint"], 40)


def test_no_row_vanishes_or_merges(tmp_path, cases):
    assert len(tables.read(cases / "one-column-gaps.csv")) == 60
    assert len(tables.read(cases / "trailing-empty-rows.csv")) == 12
    for text in 'a\tb\n"\t1\nx\t2\n"\t3\n', 'a\tb\n"5\t1\n5"\t2\ny\t3\n', 'a\tb\n"big\t1\nx\t2\ny\t3\n':
        (tmp_path / "inches.tsv").write_text(text)
        assert tables.read(tmp_path / "inches.tsv")["b"].tolist() == ["1", "2", "3"]
    (tmp_path / "from-r.tsv").write_text('"a"\t"b"\n"two\nlines"\t1\n')
    assert tables.read(tmp_path / "from-r.tsv").to_numpy().tolist() == [["two\nlines", "1"]]


def test_names_with_spaces_are_just_names(tmp_path):
    schema, _ = read(tmp_path, "body mass index,x\n" + "".join(f"{15 + n % 25},{n % 2}\n" for n in range(200)))
    assert schema.columns[0].kind == "ordered"
    schema, _ = read(tmp_path, "blood type\n" + "A positive\nB negative\nO positive\n" * 10)
    assert (schema.names, schema.columns[0].labels) == (["blood type"], ("A positive", "B negative", "O positive"))


@pytest.mark.parametrize("name", ["pets.xlsx", "pets.parquet", "pets.tsv", "pets.csv.gz", "pets.tsv.gz"])
def test_a_file_is_written_as_it_is_named_and_reads_as_the_clean_one(tmp_path, name):
    clean_schema, clean = read(tmp_path, CLEAN)
    frame = pd.read_csv(tmp_path / "pets.csv")
    tables.write(frame, path := tmp_path / name)
    reader = {".xlsx": pd.read_excel, ".parquet": pd.read_parquet}.get(path.suffix)
    assert (reader(path) if reader else pd.read_csv(path, sep="\t" if "tsv" in name else ",")).equals(frame)
    assert tables.infer_schema(tables.read(path)) == clean_schema
    torch.testing.assert_close(clean_schema.encode(tables.read(path)), clean, equal_nan=True)


@pytest.mark.parametrize("name", ["pets.xlsx", "pets.parquet"])
def test_a_damaged_file_and_a_missing_package_are_named(tmp_path, monkeypatch, name):
    with pytest.raises(ValueError, match=f"{name} is not a whole"):
        read(tmp_path, CLEAN, name)
    monkeypatch.setattr("torchstoch._data.reading.tables.find_spec", lambda _: None)
    with pytest.raises(ValueError, match=r"install the extra torchstoch\[(excel|parquet)\]"):
        tables.read(tmp_path / name)


def test_labels_of_mixed_types_come_back_as_they_are():
    frame = pd.DataFrame({"size": pd.Series([1, 2.5, "x"] * 5, dtype=object)})
    schema = tables.infer_schema(frame)
    assert list(map(repr, schema.decode(schema.encode(frame[:2]).values)["size"])) == ["1", "2.5"]
