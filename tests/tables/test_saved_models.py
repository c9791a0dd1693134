"""Models of tables as each release saved them, which every later one must open. They are never regenerated.

`python tests/tables/test_saved_models.py FOLDER`, with a release on the path, writes that release's model.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torchstoch
from torchstoch import likelihood, tables
from torchstoch.training import fit

FIXTURES = Path(__file__).parents[1] / "fixtures"
_ROWS = np.arange(240)
FRAME = pd.DataFrame(
    {
        "income": np.where(_ROWS % 4 == 0, 0, 1.04 ** (_ROWS * 7 % 240)).round(2),
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(_ROWS * 11 % 97, "D"),
        "eyes": ["blue", "brown", "green"] * 80,
        "code": [1, 2, 5] * 80,
        "has_car": _ROWS % 5 > 1,
        "fuel": pd.Series(["petrol", "diesel"] * 120).where(_ROWS % 5 > 1),
    }
)
WHOLE = FRAME.dropna()


@pytest.mark.parametrize("version", [2, 3])
def test_a_model_of_a_table_scores_samples_and_fills_as_it_did(version, tmp_path):
    folder = FIXTURES / f"format-{version}" / "models"
    torchstoch.save(torchstoch.load(folder / "table.pt"), tmp_path / "again.pt")
    expected = json.loads((folder / "table.json").read_bytes())
    for model in torchstoch.load(folder / "table.pt"), torchstoch.load(tmp_path / "again.pt"):
        np.testing.assert_allclose(likelihood.log_likelihood(model, WHOLE).per_example, expected["scores"], atol=1e-4)
        samples = tables.sample(model, 400, seed=0)
        assert (samples["income"] == 0).mean() == pytest.approx(0.25, abs=0.12)
        assert abs(samples["day"].median() - FRAME["day"].median()).days < 15
        assert samples["fuel"].isna().any() == (version > 2)
        filled = tables.impute(model, WHOLE.assign(income=np.nan), seed=0)
        assert filled["income"].median() == pytest.approx(expected["filled_income"], rel=0.5)
        assert (model._kept_log_partition is not None) == (version > 2)


if __name__ == "__main__":
    fit(model := tables.build_model(FRAME, 4), FRAME, epochs=20, seed=0)
    if hasattr(model, "_kept_log_partition"):
        likelihood.log_partition(model, keep=True)
    torchstoch.save(model, Path(sys.argv[1], "table.pt"))
    figures = {
        "scores": likelihood.log_likelihood(model, WHOLE).per_example.numpy().round(5).tolist(),
        "filled_income": tables.impute(model, WHOLE.assign(income=np.nan), seed=0)["income"].median(),
    }
    Path(sys.argv[1], "table.json").write_text(json.dumps(figures))
