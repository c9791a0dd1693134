"""Numbers and dates as people write them. A column reads as the clean one, or gets a message with the cell."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchstoch import tables
from torchstoch._data.columns.cells import Table
from torchstoch._data.reading.delimited import DelimitedFile

repeatably = settings(max_examples=40, derandomize=True, deadline=None, database=None)
NUMBERS = {
    "plain": "{:.2f}".format,
    "thousands": "{:,.2f}".format,
    "dollars": lambda x: f"{'-' * (x < 0)}${abs(x):,.2f}",
    "accounts": lambda x: f"(${-x:,.2f})" if x < 0 else f"${x:,.2f}",
    "minus": lambda x: f"{x:.2f}".replace("-", "−"),
    "percent": "{:.2f}%".format,
    "swiss": lambda x: f"CHF {x:,.2f}".replace(",", "’"),
    "comma": lambda x: f"{x:.2f}".replace(".", ","),
    "german": lambda x: f"{x:,.2f} €".translate(str.maketrans(",.", ".,")),
    "french": lambda x: f"{x:,.2f}".translate(str.maketrans(",.", "\u202f,")),
    "scientific": "{:.8E}".format,
}
DATES = ["%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%B %d, %Y", "%d-%b-%Y"]
DATES += ["%Y-%m-%dT%H:%M:%S", "%m/%d/%Y %I:%M %p"]


def clean_table(seed, rows=60):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "pet": rng.choice(["cat", 'the "dog"', "éel; or, not"], rows),
            "pay": rng.normal(1000, 5000, rows).round(2),
            "day": pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "D"),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.1)


@st.composite
def saved_tables(draw):
    """A clean frame, and the same as the text of a file."""
    frame = clean_table(draw(st.integers(0, 10**6)))
    number, date, gap = (draw(st.sampled_from(each)) for each in (list(NUMBERS), DATES, ["", "NA", "#N/A", "NULL"]))
    spelled = frame.assign(pay=frame["pay"].map(NUMBERS[number], "ignore"), day=frame["day"].dt.strftime(date))
    rows = [list(frame), *spelled.fillna(gap).to_numpy().tolist()]
    rows += [[""] * 3] * draw(st.integers(0, 2))
    rows[:0] = draw(st.sampled_from([[], [["Pets"]], [["Pets", "", ""], ["", "", ""]], [[]]]))
    dialect = {
        "delimiter": draw(st.sampled_from(",;\t|")),
        "lineterminator": draw(st.sampled_from(["\n", "\r\n", "\r"])),
        "quoting": draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    }
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return frame, draw(st.sampled_from(["", "\ufeff"])) + text.getvalue()


@pytest.mark.filterwarnings("ignore:.*looks like a title")
@repeatably
@given(saved_tables())
def test_a_table_in_any_spelling_reads_as_the_clean_one(tmp_path_factory, table):
    frame, text = table
    (path := tmp_path_factory.mktemp("spelled") / "table.csv").write_bytes(text.encode())
    read = tables.read(path)
    schema = tables.infer_schema(read)
    assert schema == tables.infer_schema(frame)
    np.testing.assert_array_equal(schema.encode(read).values[: len(frame)], schema.encode(frame).values)
    np.testing.assert_array_equal(Table(read, "").cells(1).numbers()[: len(frame)], frame["pay"])


@pytest.mark.filterwarnings("ignore:.*looks like a title")
@settings(repeatably, max_examples=15)
@given(saved_tables(), st.booleans())
def test_impute_keeps_every_known_cell_and_spells_the_new_ones_alike(tmp_path_factory, table, draw):
    frame, text = table
    (path := tmp_path_factory.mktemp("spelled") / "table.csv").write_bytes(text.encode())
    read = tables.read(path)
    model = tables.build_model(frame, 2)
    filled = tables.impute(model, read, draw=draw, seed=0)
    assert ((filled == read)[: len(frame)].to_numpy() == frame.notna().to_numpy()).all()
    cells = Table(filled, "").cells
    assert (cells(1).numbers().min(), cells(1).numbers().max()) == (frame["pay"].min(), frame["pay"].max())
    assert cells(2).date_format == Table(read, "").cells(2).date_format
    assert model.schema.encode(filled).known is None


CELLS = st.text(' ,;\t"\n\rab=1é', max_size=5)


@settings(repeatably, max_examples=150)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), CELLS, st.sampled_from(",;\t"), st.data())
def test_a_copy_of_a_file_differs_in_just_the_changed_cell(tmp_path_factory, rows, new, separator, data):
    folder = tmp_path_factory.getbasetemp()
    rows = [[cell.replace("=", "b") for cell in row] for row in rows]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    (folder / "old.csv").write_bytes(text.getvalue().encode())
    file = DelimitedFile(folder / "old.csv", "utf-8", separator)
    file.copy(folder / "new.csv", {})
    assert (folder / "new.csv").read_bytes().decode() == text.getvalue()
    row, place = data.draw(st.integers(0, len(rows) - 1)), data.draw(st.integers(0, 1))
    rows[row][place] = f"x{new}"
    file.copy(folder / "new.csv", {list(file.records())[row].line: {place: f"x{new}"}})
    with (folder / "new.csv").open(newline="", encoding="utf-8") as copy:
        assert list(csv.reader(copy, delimiter=separator)) == rows


def numbers(frame, name):
    return Table(frame, "data").cells(frame.columns.get_loc(name)).numbers()


def column(cells, **others):
    return tables.infer_schema(pd.DataFrame({"x": cells, **others})).columns[0]


def test_the_cases_of_spelled_numbers(cases):
    assert numbers(tables.read(cases / "german-thousands.csv"), "miete")[1:4].tolist() == [891, 2016, 1204]
    assert numbers(tables.read(cases / "diverges.csv"), "miete")[1:3].tolist() == [1826, 1102]
    assert numbers(tables.read(cases / "dollar.csv"), "x")[:2].tolist() == [222.99, 4.99]
    assert numbers(tables.read(cases / "percent.csv"), "share")[:2].tolist() == [51, 48]
    for name in "dollar.csv", "percent.csv":
        assert tables.infer_schema(tables.read(cases / name)).columns[1].kind == "ordered"
    clean = pd.read_csv(path := cases / "semicolon-decimal-comma.csv", sep=";", decimal=",")
    assert tables.infer_schema(tables.read(path)) == tables.infer_schema(clean)


@pytest.mark.parametrize(
    ("text", "options", "first"),
    [
        ("a,b\n2.016,x\n1.204,y\n", {}, 2.016),
        ("a;b\n2.016;x\n1.204;y\n", {}, None),
        ("a;b\n2.016;x\n1.204;y\n", {"decimal": ","}, 2016),
        ("a;b\n2.016;x\n1.204;y\n", {"decimal": "."}, 2.016),
        ("a;b\n2.016;1,5\n1.204;2\n", {}, 2016),
        ("a;b\n2.016;1.5\n1.204;2\n", {}, 2.016),
        ("a,b\n2.016,x\n891,y\n", {}, None),
        ("a,b\n2.010,x\n891,y\n", {}, 2010),
        ('a,b\n"2,016",x\n"1,204",y\n', {}, None),
        ('a,b\n"$2,016",x\n"$1,204",y\n', {}, 2016),
        ('a,b\n"2,016",x\n"0,204",y\n', {}, 2.016),
        ('a,b\n"12,34,567",x\n"1,204",y\n', {}, 1234567),
    ],
)
def test_a_mark_that_may_part_thousands_is_settled_or_refused(tmp_path, text, options, first):
    (tmp_path / "a.csv").write_text(text)
    frame = tables.read(tmp_path / "a.csv", **options)
    if first is None:
        with pytest.raises(ValueError, match=r"line 2, column 'a' .*2.016', whose .*--decimal"):
            numbers(frame, "a")
    else:
        assert numbers(frame, "a")[0] == first


def test_a_model_of_thousands_doubts_a_lone_number_with_a_point(cases):
    schema = tables.infer_schema(tables.read(cases / "diverges.csv"))
    with pytest.raises(ValueError, match=r"'1\.826', whose point"):
        schema.encode(tables.read(cases / "diverges.csv")[1:2])


@pytest.mark.parametrize(
    ("odd", "message"),
    [("1o.5", "has '1o.5', which is not a finite"), ("None", "--missing"), ("<0.5", "'<0.5'"), ("5%", "in one unit")],
)
def test_numbers_with_one_odd_cell_get_a_message_with_it(odd, message):
    with pytest.raises(ValueError, match=f"row 500, column 'x' .*{message}"):
        column([*(f"{n % 100 / 2}" for n in range(500)), odd])


def test_numbers_with_units_do_not_become_categories():
    with pytest.raises(ValueError, match="has '0 kg', which is not a finite number"):
        column([f"{n % 100} kg" for n in range(1000)])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*(str(n % 100) for n in range(1000)), "05"], "row 1000, .* has '05', so the column is read as 101 categ"),
        ([f"Rs {n % 100}" for n in range(1000)], "has 'Rs 0', so the column is read as 100 categories"),
        ([f"Sept {n % 30 + 1}, 2019" for n in range(300)], "has 'Sept 1, 2019', so the column is read as 30 categ"),
        ([*(f"{n % 4},5" for n in range(100)), "x"], "has 'x' among numbers"),
        ([*(str(n % 15) for n in range(300)), "x", "y"], "has 'x' among numbers"),
        ([f"name{n // 3}" for n in range(300)], r"in 100% of its cells, which all become '\(other\)'.*--keep-rare"),
    ],
)
def test_no_column_loses_its_order_or_most_of_its_labels_in_silence(cells, message):
    with pytest.warns(UserWarning, match=message):
        column(cells)


def test_codes_too_long_for_a_float_are_not_merged():
    cells = [str(10**17 + n % 10) for n in range(100)]
    with pytest.raises(ValueError, match=r"10 different values.*categorical"):
        column(cells)
    assert len(tables.infer_schema(pd.DataFrame({"x": cells}), kinds={"x": "categorical"}).columns[0].labels) == 10


@pytest.mark.parametrize(
    ("cell", "word", "is_gap"),
    [
        ("-999.0", "-999", True),
        ("-999,00", "-999", True),
        ("9999-12-31 00:00:00", "9999-12-31", True),
        ("99.000", "99", False),
        ("990", "99", False),
    ],
)
def test_a_word_for_gaps_names_its_value_with_idle_zeros_too(tmp_path, cell, word, is_gap):
    (tmp_path / "a.csv").write_text(f"x;y\n{cell};a\n")
    assert (not Table(tables.read(tmp_path / "a.csv", missing=word), "").cells(0).present) == is_gap


def test_words_for_gaps_look_alikes_and_codes(cases):
    schema = tables.infer_schema(frame := tables.read(cases / "r-na.csv"))
    assert schema.columns[0].labels == ("no", "yes")
    assert int((~schema.encode(frame).known).sum()) == 5
    with pytest.warns(UserWarning, match="has 'none' among numbers"):
        assert "none" in tables.infer_schema(tables.read(cases / "none-children.csv")).columns[1].labels
    with pytest.warns(UserWarning, match="has 'No' and 'no'"):
        tables.infer_schema(tables.read(cases / "no-No.csv"))
    with pytest.warns(UserWarning, match="which are read as two codes"):
        schema = tables.infer_schema(frame := tables.read(cases / "icd9.csv"))
    assert schema.decode(schema.encode(frame).values)["x"].tolist() == frame["x"].tolist()
    assert len(column([f"{n % 30 * 321:05}" for n in range(300)]).labels) == 30


def test_the_order_of_day_and_month_is_settled_or_refused(tmp_path):
    dates = [f"{day:02}/{month:02}/2019" for day in (3, 5, 7) for month in (4, 8)]
    with pytest.raises(ValueError, match=r"row 0, column 'x' of data, has '03/04/2019'.*--dates dmy"):
        column(dates)
    assert column(dates, other=["30/08/2019"] * 6) == column(pd.to_datetime(dates, dayfirst=True))
    (tmp_path / "a.csv").write_text("\n".join(["x", *dates]))
    assert tables.infer_schema(tables.read(tmp_path / "a.csv", dates="mdy")).columns[0] == column(pd.to_datetime(dates))


def test_a_flawed_date_and_a_year_of_two_digits_are_named():
    dates = pd.date_range("2021-01-02", periods=30)
    with pytest.raises(ValueError, match=r"row 0, column 'x' .* has '2021-02-30', which is not a date"):
        column(["2021-02-30", *dates.strftime("%Y-%m-%d")] * 5)
    with pytest.warns(UserWarning, match="has '31/01/21', which is read as 2021-01-31"):
        assert column(dates.strftime("%d/%m/%y")) == column(dates)


DAYS = pd.date_range("2021-01-01", periods=60)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (DAYS, "dates"),
        (DAYS.strftime("%Y%m%d").astype(int), "dates"),
        (pd.date_range("2021-01-01", periods=60, freq="7s"), "times"),
        (pd.date_range("2021-01-01", periods=60, freq="h", tz="Europe/Oslo"), "times in UTC"),
        (pd.date_range("2003-01-01", periods=60, freq="MS").strftime("%Y-%m"), "months"),
        (pd.date_range("2021-01-01 09:00", periods=60, freq="15min").strftime("%H:%M"), "times of day"),
        (pd.timedelta_range("-1D", periods=60, freq="90min"), "durations"),
    ],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_times_go_in_and_come_out_as_times(cells, kind, as_text):
    whole = pd.DataFrame({"when": cells.astype(str) if as_text else cells})
    frame = whole.mask(whole.index.to_numpy()[:, None] == 5)
    model = tables.build_model(frame, 2)
    assert model.schema.columns[0].times == kind
    values = model.schema.columns[0]._values
    known = set(values(Table(whole, "").cells(0)))
    samples = model.schema.decode(model.schema.encode(whole).values)
    assert samples["when"].dtype.kind == {"months": "O", "times of day": "O", "durations": "m"}.get(kind, "M")
    filled = tables.impute(model, frame, seed=0)
    assert filled.drop(5).equals(frame.drop(5))
    for each in samples, filled:
        assert (
            min(known) <= values(Table(each, "").cells(0)).min() < values(Table(each, "").cells(0)).max() <= max(known)
        )


def test_a_date_that_means_never_is_named_and_drags_no_gap_away():
    frame = pd.DataFrame({"until": [*DAYS.strftime("%Y-%m-%d")] * 4 + ["9999-12-31"] * 6 + [""]})
    with pytest.warns(UserWarning, match="'until' of data has 9999-12-31"):
        model = tables.build_model(frame, 2)
    assert tables.impute(model, frame)["until"].iloc[-1].startswith("2021-")


@pytest.mark.parametrize("code", [-1, -999, 9999])
def test_a_number_that_marks_gaps_gets_a_warning(code):
    with pytest.warns(UserWarning, match=f"'x' of data has {code}, which is read as a value"):
        column([*range(100), *range(100), code])
