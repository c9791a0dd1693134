"""Real columns as tables have them: skewed, piled, clustered, far from 0 or huge."""

import numpy as np
import pandas as pd
import pytest
import torch
from enumeration import LEAST_P_VALUE, MOST_STANDARD_ERRORS
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import torchstoch
from torchstoch import tables
from torchstoch._data.columns.binning import LEAST_ROWS, fit_bins
from torchstoch.likelihood import independent_log_likelihood, log_likelihood
from torchstoch.training import fit

ROWS = 4000
LAWS = {
    "money": lambda rng: rng.lognormal(10, 1.5, ROWS).round(2),
    "money or none": lambda rng: (rng.lognormal(7, 1.2, ROWS) * (rng.random(ROWS) < 0.1)).round(2),
    "counts": lambda rng: rng.lognormal(1.5, 1.2, ROWS).round(),
    "profit": lambda rng: 100 * rng.standard_t(1.5, ROWS),
    "changes": lambda rng: rng.normal(size=ROWS) * (rng.random(ROWS) < 0.32),
    "marks": lambda rng: rng.normal(85, 20, ROWS).clip(max=100).round(1),
    "hours": lambda rng: np.where(rng.random(ROWS) < 0.47, 40, rng.normal(40, 15, ROWS).clip(1, 99).round()),
    "latitude": lambda rng: rng.normal(51.5, 1e-6, ROWS),
    "clusters": lambda rng: rng.normal(rng.choice([4, 4, 200], ROWS)).round(3),
    "stars": lambda rng: rng.choice([0.5, 1, 3, 4.5, 5], ROWS),
    "tiny": lambda rng: rng.lognormal(-60, 10, ROWS),
}


def redrawn(values, times=1):
    """The values as a model that had their bins right would give them."""
    frame = pd.DataFrame({"x": values})
    schema = tables.infer_schema(frame)
    return schema.decode(schema.encode(frame).values.repeat(times, 1), seed=0)["x"].to_numpy()


def independent(frame, **options):
    fit(model := tables.build_model(tables.infer_schema(frame, **options), 2), frame, epochs=1, seed=0, progress=False)
    return model


@pytest.mark.parametrize("law", LAWS)
def test_samples_are_spread_as_the_data_within_its_range_and_at_its_precision(law):
    values = LAWS[law](np.random.default_rng(0))
    samples = tables.sample(independent(pd.DataFrame({"x": values})), ROWS, seed=0)["x"].to_numpy()
    assert stats.ks_2samp(samples, values).pvalue > LEAST_P_VALUE
    assert values.min() <= samples.min() < samples.max() <= values.max()
    assert abs(samples.mean() - values.mean()) < MOST_STANDARD_ERRORS * values.std() * np.sqrt(2 / ROWS)
    for decimals in range(4):
        assert (samples.round(decimals) == samples).all() == (values.round(decimals) == values).all()


@pytest.mark.parametrize(("law", "pile"), [("hours", 40), ("changes", 0), ("money or none", 0), ("marks", 100)])
def test_a_pile_keeps_its_share_and_a_tail_its_mean(law, pile):
    values = LAWS[law](np.random.default_rng(0))
    samples = redrawn(values, 10)
    assert (samples == pile).mean() == pytest.approx((values == pile).mean(), abs=0.002)
    assert abs(samples.mean() - values.mean()) < values.std() / np.sqrt(ROWS)


def test_a_void_stays_empty_and_few_values_stay_themselves():
    samples = redrawn(LAWS["clusters"](np.random.default_rng(0)))
    assert ((samples > 10) & (samples < 190)).mean() < 0.005
    values = LAWS["stars"](np.random.default_rng(0))
    assert (redrawn(values) == values).all()


def test_the_cases_of_ranges_and_huge_numbers(cases, tmp_path):
    frame = pd.read_csv(cases / "adults.csv")
    for name in "age", "percent":
        assert frame[name].min() <= (samples := redrawn(frame[name], 10)).min() < samples.max() <= frame[name].max()
    for name, low, high in ("huge-numbers.csv", 5e18, 15e18), ("1e300.csv", 5, 15):
        model = independent(frame := tables.read(cases / name))
        tables.write(tables.sample(model, 200), tmp_path / "samples.csv")
        assert pd.read_csv(tmp_path / "samples.csv")["x"].between(low, high).all()
        assert max(map(len, (tmp_path / "samples.csv").read_text().split())) < 15
        assert log_likelihood(model, frame).per_example.isfinite().all()


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(-300, 300), st.sampled_from([1, 1, 1, 2, 4, 5, 30])), min_size=5, max_size=80),
    st.sampled_from([1, 0.01, 0.25, 1000, np.pi, 1e-30, 1e17]),
)
def test_bins_hold_no_rare_value_and_leave_no_row_out(pairs, unit):
    values = np.repeat([value**3 * unit for value, _ in pairs], [count for _, count in pairs]).astype(float)
    bins = fit_bins(values)
    distinct, counts = np.unique(values, return_counts=True)
    assert not set(distinct[counts < LEAST_ROWS]) & {*bins.edges, *bins.piles}
    assert np.bincount(bins.codes(values).astype(int)).tolist() == list(bins.rows)
    assert min(bins.rows) >= LEAST_ROWS
    codes = np.arange(len(bins)).repeat(20)
    samples = bins.draw(codes, np.random.default_rng(0))
    assert (bins.codes(samples) == codes).all()
    slack = 1e-12 * abs(values).max()
    assert values.min() - slack <= samples.min() <= samples.max() <= values.max() + slack
    assert np.isfinite(bins.log_density(values)).all()


@pytest.mark.parametrize("law", ["counts", "hours", "stars"])
def test_the_probabilities_of_all_values_sum_to_1(law):
    frame = pd.DataFrame({"x": LAWS[law](np.random.default_rng(0))})
    model = independent(frame)
    step = model.schema.columns[0].bins.step
    grid = pd.DataFrame({"x": np.arange(-20_000, 20_000) * step})
    for scores in log_likelihood(model, grid).per_example, independent_log_likelihood(model, grid, frame):
        assert float(scores.exp().sum()) * step == pytest.approx(1, abs=1e-4)


def test_the_density_is_in_the_tables_own_units_and_falls_beyond_its_range():
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(50, 10, ROWS)})
    model = independent(frame)
    grid = pd.DataFrame({"x": 50 + 10 * np.sinh(np.linspace(-9, 9, 100_000))})
    assert integrate.trapezoid(log_likelihood(model, grid).per_example.exp(), grid["x"]) == pytest.approx(1, abs=2e-3)
    unseen = pd.DataFrame({"x": np.random.default_rng(1).normal(50, 10, ROWS)})
    assert log_likelihood(model, unseen).value == pytest.approx(stats.norm(50, 10).logpdf(unseen).mean(), abs=0.04)
    assert (log_likelihood(model, pd.DataFrame({"x": [50, 100, 200, 1e6]})).per_example.diff() < -1).all()
    assert independent_log_likelihood(model, pd.DataFrame({"x": [np.nan, 5.0]}), frame)[0] == 0


def test_gaps_get_the_expected_value_and_other_cells_stay():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"pay": rng.lognormal(10, 1, ROWS).round(2), "pet": rng.choice(["cat", "dog"], ROWS)})
    rows = frame[:202].assign(pay=[-5.125, 123456789.01, *[np.nan] * 200], who=range(202))
    filled = tables.impute(independent(frame), rows, seed=0)
    assert filled[:2].equals(rows[:2])
    assert filled["pay"][2:].mean() == pytest.approx(frame["pay"].mean(), rel=0.1)  # The median is 40% lower.


@pytest.mark.parametrize("law", LAWS)
def test_a_schema_comes_back_from_a_file(law, tmp_path):
    frame = pd.DataFrame({"x": LAWS[law](np.random.default_rng(0))})
    torchstoch.save(tables.build_model(frame, 2), tmp_path / "model.pt")
    assert torchstoch.load(tmp_path / "model.pt").schema == tables.infer_schema(frame)


def test_a_column_can_still_be_gaussian():
    frame = pd.DataFrame({"cm": np.random.default_rng(0).normal(170, 9, 500).round(), "stars": [1, 2, 3, 4] * 125})
    model = independent(frame, kinds={"cm": "gaussian"})
    assert torch.equal(model.schema.encode(frame).values[:, 0], torch.tensor(frame["cm"].to_numpy()))
    filled = tables.impute(model, frame[:2].assign(cm=[np.nan, 150]), seed=0)
    assert filled["cm"].tolist() == pytest.approx([170, 150], abs=3)
