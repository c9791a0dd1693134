"""Real columns as tables have them: skewed, piled on a limit, far from 0, or dates."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats

import torchstoch
from torchstoch import tables
from torchstoch.likelihood import independent_log_likelihood, log_likelihood
from torchstoch.training import fit

ROWS = 4000
LAWS = {
    "money": lambda rng: rng.lognormal(10, 1.5, ROWS).round(2),
    "money or none": lambda rng: (rng.lognormal(4, 1, ROWS) * (rng.random(ROWS) < 0.7)).round(2),
    "counts": lambda rng: rng.lognormal(1.5, 1.2, ROWS).round(),
    "profit": lambda rng: 100 * rng.standard_t(1.5, ROWS),
    "marks": lambda rng: rng.normal(85, 20, ROWS).clip(max=100).round(1),
    "latitude": lambda rng: rng.normal(51.5, 1e-6, ROWS),
}


def one_normal(frame):
    """A model whose columns are independent normals on their scales."""
    fit(model := tables.build_model(frame, 2), frame, epochs=1, seed=0, progress=False)
    return model


@pytest.mark.parametrize("law", LAWS)
def test_samples_are_spread_as_the_data(law):
    frame = pd.DataFrame({"x": LAWS[law](np.random.default_rng(0))})
    model = one_normal(frame)
    torch.manual_seed(0)
    samples = model.schema.decode(model.sample(ROWS, steps=10))
    assert stats.ks_2samp(samples["x"], frame["x"]).statistic < 0.1  # The distance at which train warns.


@pytest.mark.parametrize("law", LAWS)
def test_values_come_back_from_their_scale_and_from_a_file(law, tmp_path):
    frame = pd.DataFrame({"x": LAWS[law](np.random.default_rng(0))})
    torchstoch.save(tables.build_model(frame, 2), tmp_path / "model.pt")
    schema = torchstoch.load(tmp_path / "model.pt").schema
    assert schema == tables.infer_schema(frame)
    np.testing.assert_allclose(schema.decode(schema.encode(frame).values), frame, rtol=1e-12)


def test_normal_and_clustered_columns_stay_as_they_are():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"cm": rng.normal(170, 9, 500).round(), "kg": rng.normal(rng.choice([4, 4, 20], 500))})
    assert [column.scale for column in tables.infer_schema(frame).columns] == [None, None]


def test_the_density_is_in_the_tables_own_units():
    frame = pd.DataFrame({"x": LAWS["money"](np.random.default_rng(0))})
    model = one_normal(frame)
    assert str(model.schema) == "'x': real, on a log scale"
    sizes = np.geomspace(1e-2, 1e10, 3000)
    grid = pd.DataFrame({"x": [*-sizes[::-1], *sizes]})
    for scores in log_likelihood(model, grid).per_example, independent_log_likelihood(model, grid, frame):
        assert integrate.trapezoid(scores.exp().numpy(), grid["x"]) == pytest.approx(1, abs=1e-3)
    assert independent_log_likelihood(model, pd.DataFrame({"x": [np.nan, 5.0]}), frame)[0] == 0


def test_gaps_get_the_expected_value_and_other_cells_stay():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"pay": rng.lognormal(10, 1, ROWS).round(2), "pet": rng.choice(["cat", "dog"], ROWS)})
    given = frame[:202].assign(pay=[-5.125, 123456789.01, *[np.nan] * 200], who=range(202))
    filled = tables.impute(one_normal(frame), given, seed=0)
    assert filled[:2].equals(given[:2])
    # The median is 40% lower. The mean of 6,400 draws has a standard error of 1.6%, and that of the data 2.1%.
    assert filled["pay"][2:].mean() == pytest.approx(frame["pay"].mean(), rel=0.1)


@pytest.mark.parametrize(
    ("times", "kind"),
    [
        (pd.date_range("2021-01-01", periods=60), "dates"),
        (pd.date_range("2021-01-01", periods=60, freq="7s"), "times"),
        (pd.date_range("2021-01-01", periods=60, freq="h", tz="Europe/Oslo"), "times in UTC"),
    ],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_times_go_in_and_come_out_as_times(times, kind, as_text):
    frame = pd.DataFrame({"when": times.astype(str) if as_text else times, "late": np.arange(60) > 30})
    frame.loc[5, "when"] = None
    model = one_normal(frame)
    assert str(model.schema.columns[0]) == kind
    assert list(model.schema.decode(model.schema.encode(frame[6:]).values.float())["when"]) == list(times[6:])
    filled = tables.impute(model, frame, seed=0)
    assert filled.drop(5).equals(frame.drop(5))
    assert times[0] < pd.Timestamp(filled["when"][5]) < times[-1]


@pytest.mark.parametrize(("form", "odd"), [("%d/%m/%Y", "01/01/2021"), ("%Y-%m-%d", "2021-02-30")])
def test_other_dates_are_refused_with_the_form_to_write(form, odd):
    dates = [odd, *pd.date_range("2021-01-02", periods=30).strftime(form)] * 5
    with pytest.raises(ValueError, match=f"row 0, column 'when' .* has '{odd}', which is not a date"):
        tables.infer_schema(pd.DataFrame({"when": dates}))


@pytest.mark.parametrize("code", [-1, -999, 9999])
def test_a_number_that_marks_gaps_gets_a_warning(code):
    with pytest.warns(UserWarning, match=f"'age' of data has {code}, which is read as a value"):
        tables.infer_schema(pd.DataFrame({"age": [*range(100), *range(100), code]}))


def test_every_refused_column_is_named_at_once():
    frame = pd.DataFrame({"id": range(50), "x": [0, 1] * 25, "name": [f"p{n}" for n in range(50)], "notes": ""})
    with pytest.raises(ValueError, match=r"column 'id' .* refused too: 'name', 'notes'"):
        tables.infer_schema(frame)
