"""What samples and filled gaps keep of the relations between columns."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from enumeration import LEAST_P_VALUE, randomised
from scipy import stats

import torchstoch
from torchstoch import tables
from torchstoch.training import fit

ROWS = 1500


def trained(frame, hidden=8, epochs=30):
    model = tables.build_model(frame, hidden)
    fit(model, frame, epochs=epochs, weight_decay=1e-4, seed=0, progress=False)
    return model


@pytest.fixture(scope="module")
def people():
    rng = np.random.default_rng(0)
    years = rng.choice(8, ROWS, p=np.arange(8, 0, -1) / 36)
    city = rng.integers(12, size=ROWS)
    has_car = rng.random(ROWS) < 0.3 + 0.05 * years
    frame = pd.DataFrame({"school": [f"s{n * 3 % 8}" for n in years], "years": years, "city": [f"c{n}" for n in city]})
    frame["country"] = [f"k{n % 3}" for n in city]
    frame["has_car"] = np.where(has_car, "yes", "no")
    frame["fuel"] = pd.Series(rng.choice(["petrol", "diesel", "electric"], ROWS)).where(has_car)
    frame["miles"] = pd.Series(rng.lognormal(9, 1, ROWS).round()).where(has_car & (rng.random(ROWS) < 0.9))
    return frame.join(pd.get_dummies(rng.choice(5, ROWS, p=[0.4, 0.3, 0.2, 0.09, 0.01]), prefix="job", dtype=int))


@pytest.fixture(scope="module")
def model(people, tmp_path_factory):
    torchstoch.save(trained(people), path := tmp_path_factory.mktemp("people") / "model.pt")
    return torchstoch.load(path)


def assert_possible(rows, people):
    for pair in ["school", "years"], ["city", "country"]:
        assert len(rows.merge(people[pair].drop_duplicates())) == len(rows)
    assert (rows.filter(like="job").sum(axis=1) == 1).all()
    assert (rows["fuel"].isna() == (rows["has_car"] == "no")).all()
    assert rows["miles"][rows["has_car"] == "no"].isna().all()


def test_samples_keep_the_rules_and_the_shares(model, people):
    for samples in tables.sample(model, 2000, seed=0), model.schema.decode(model.sample(2000, 50)):
        assert_possible(samples, people)
        for name in "school", "city", "has_car", "job_0", "job_3":
            counts = pd.concat([samples[name].value_counts(), people[name].value_counts()], axis=1)
            assert stats.chi2_contingency(counts).pvalue > LEAST_P_VALUE


@pytest.mark.parametrize("draw", [False, True])
def test_filled_gaps_keep_the_rules_and_planned_gaps_stay(model, people, draw):
    hidden = np.random.default_rng(1).random((300, people.shape[1])) < 0.3
    hidden[:, people.columns.get_indexer(["fuel", "miles"])] = False
    rows = people[:300].mask(hidden)
    filled = tables.impute(model, rows, draw=draw, seed=0)
    assert ((filled == rows) | rows.isna()).all(axis=None)
    assert_possible(filled, people)
    assert (filled["has_car"] == people["has_car"][:300]).all()
    assert rows["miles"][filled["has_car"] == "yes"].isna().any()
    assert filled["miles"][filled["has_car"] == "yes"].notna().all()


def test_many_whole_numbers_determine_each_other_exactly():
    age = np.random.default_rng(0).integers(18, 90, ROWS)
    frame = pd.DataFrame({"age": age, "born": 2024 - age, "group": [f"{each // 7 * 7}+ years" for each in age]})
    samples = tables.sample(tables.build_model(frame, 2), 500, seed=0)
    assert len(samples.merge(frame.drop_duplicates())) == 500


def test_close_numbers_keep_to_their_joint_range_which_holds_nearly_all_real_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2 * ROWS)
    frame = pd.DataFrame({"x": x, "y": np.exp(0.2 * rng.normal(size=len(x)) - x), "z": rng.normal(size=len(x))})
    schema = tables.infer_schema(frame[:ROWS])
    assert [rule.columns for rule in schema.rules] == [(0, 1)]
    codes = schema.encode(frame).values
    is_moved = (schema.encode(schema.decode(codes)).values != codes).any(1)
    assert not is_moved[:ROWS].any()
    assert is_moved[ROWS:].sum() <= 5
    codes[:, 1] = codes[:, 1].roll(1)
    repaired = schema.decode(codes)
    assert abs(np.log(repaired["y"]) + repaired["x"]).max() < 2
    assert (schema.encode(repaired).values == codes)[:, [0, 2]].all()


def test_unrelated_columns_and_gaps_get_no_rules():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((400, 60)) < np.geomspace(0.005, 0.5, 60)).astype(float)
    frame[60], frame[61] = [f"n{n}" for n in rng.integers(50, size=400)], rng.normal(size=400)
    schema = tables.infer_schema(frame.mask(rng.random(frame.shape) < 0.2))
    assert not schema.rules
    assert not any(column.can_be_empty for column in schema.columns)


def test_gaps_that_are_likelier_in_some_rows_are_sampled_so_and_still_filled():
    rng = np.random.default_rng(0)
    is_young = rng.random(ROWS) < 0.5
    pay = pd.Series(rng.normal(np.where(is_young, 20, 50), 3).round(1))
    frame = pd.DataFrame({"young": is_young, "pay": pay.mask(rng.random(ROWS) < np.where(is_young, 0.5, 0.1))})
    model = trained(frame, epochs=150)
    samples = tables.sample(model, 2000, seed=0)
    assert samples["pay"].isna().groupby(samples["young"]).mean().tolist() == pytest.approx([0.1, 0.5], abs=0.08)
    filled = tables.impute(model, frame, seed=0)["pay"]
    assert filled.notna().all()
    assert np.sqrt(np.mean((filled - pay)[frame["pay"].isna()] ** 2)) < 4.5  # 3 is the best, and the mean gives 16.


def test_rows_with_given_cells_follow_the_conditional():
    frame = pd.DataFrame({"a": list("xyz") * 20, "b": list("pqrs") * 15, "c": [1, 2, 3, 4, 5] * 12})
    model = randomised(tables.build_model(frame, 3), scale=0.7)
    rows = frame[frame["a"] == "y"]
    weights = (-model.free_energy(rows)).detach().softmax(0).double().numpy()
    samples = tables.sample(model, 5000, given={"a": "y"}, seed=0)
    counts = samples.value_counts().reindex(pd.MultiIndex.from_frame(rows), fill_value=0)
    assert counts.sum() == 5000
    assert stats.chisquare(counts, 5000 * weights / weights.sum()).pvalue > LEAST_P_VALUE
    others = tables.sample(model, 5000, given={"a": "x"}, seed=0).assign(a="y").value_counts().reindex(counts.index)
    assert stats.chisquare(others.fillna(0), 5000 * weights / weights.sum()).pvalue < LEAST_P_VALUE


def test_given_cells_are_kept_or_refused_with_the_cause(model, people):
    samples = tables.sample(model, 100, given={"miles": "12,345.5", "years": 2}, seed=0)
    assert (set(samples["miles"]), set(samples["years"]), set(samples["has_car"])) == ({12345.5}, {2}, {"yes"})
    assert_possible(samples, people)
    assert set(tables.sample(model, 100, given={"fuel": None}, seed=0)["has_car"]) == {"no"}
    for given, message in [
        ({"town": "c1"}, "'town', which is no column"),
        ({"city": "Atlantis"}, "'Atlantis' for 'city', which the model does not know"),
        ({"has_car": "no", "fuel": "petrol"}, "no row of the model's table is like what is given"),
    ]:
        with pytest.raises(ValueError, match=message):
            tables.sample(model, 5, given=given)


def test_rare_labels_are_pooled_unless_they_are_to_be_kept():
    frame = pd.DataFrame({"doctor": ["A"] * 5 + ["B"] * 4 + ["C"] * 4 + ["D"] * 6 + [None]})
    model = tables.build_model(frame, 2)
    assert model.schema.columns[0].labels == ("A", "D", "(other)")
    fit(model, frame, epochs=1, progress=False)
    assert tables.impute(model, frame)["doctor"].tolist() == [*frame["doctor"][:-1], "D"]
    assert tables.infer_schema(frame, keep_rare=True).columns[0].labels == tuple("ABCD")


@pytest.mark.slow
def test_the_defaults_keep_a_close_relation_between_numbers():
    rng = np.random.default_rng(0)
    x = rng.normal(size=12_000)
    frame = pd.DataFrame({"x": x, "y": 2 * x + 0.5 * rng.normal(size=len(x))})
    spreads = []
    for seed in range(3):
        fit(model := tables.build_model(frame[:2000], 32), frame[:2000], seed=seed, progress=False)
        filled = tables.impute(model, frame[2000:].assign(y=np.nan), draw=True, seed=0)
        line = np.polyfit(filled["x"], filled["y"], 1)
        assert line[0] == pytest.approx(2, abs=0.07)
        spreads.append(np.std(filled["y"] - np.polyval(line, filled["x"])))
    assert 0.48 < np.median(spreads) < 0.56


def test_times_that_follow_others_still_do(tmp_path):
    rng = np.random.default_rng(0)
    days = np.cumsum([rng.integers(700, size=600), rng.integers(1, 13, 600), rng.integers(0, 5, 600)], 0)
    names = ["ordered", "sent", "arrived"]
    frame = pd.DataFrame(dict(zip(names, days.astype("M8[D]").astype("M8[s]"), strict=True)))[names[::-1]]
    frame["other"] = rng.integers(700, size=600).astype("M8[D]").astype("M8[s]")
    model = tables.build_model(frame, 3)
    torchstoch.save(model, tmp_path / "model.pt")
    model = torchstoch.load(tmp_path / "model.pt")
    assert model.schema == tables.infer_schema(frame)
    assert "'sent' follows 'ordered'; 'arrived' follows 'sent'" in str(model.schema)
    assert len(model.schema.spans) == 2

    holes = frame.mask(rng.integers(3, size=(600, 1)) == np.arange(4))
    filled = [tables.impute(model, holes, draw=draw, seed=0) for draw in (False, True)]
    given = tables.sample(model, 200, given={"arrived": "1971-01-01"}, seed=0)
    assert (given["arrived"] == "1971-01-01").all()
    assert all(((each == holes) | holes.isna()).all(axis=None) for each in filled)
    for rows in (tables.sample(model, 500, seed=0), given, *filled):
        first, second = ((rows[end] - rows[start]).dt.days for start, end in pairwise(names))
        assert first.between(1, 12).all()
        assert second.between(0, 4).all()
        assert 5.5 < first.mean() < 7.5
