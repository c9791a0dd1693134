import decimal

import numpy as np
import pandas as pd
import pytest
import torch

from torchstoch._data.frames import column_names, match_columns
from torchstoch._data.rows import as_tensor


def test_columns_of_every_numeric_kind_are_read_with_nan_in_their_gaps():
    frame = pd.DataFrame(
        {
            "bool": [True, False],
            "Int64": pd.array([2**40 + 1, None], "Int64"),
            "boolean": pd.array([None, True], "boolean"),
            "Float32": pd.array([0.5, None], "Float32"),
            "category": pd.Categorical([7, None]),
            "object": pd.Series([decimal.Decimal("1.5"), None], dtype=object),
            "sparse": pd.arrays.SparseArray([False, True]),
            "time": pd.to_datetime(["1970-01-02", None]),
            "zoned": pd.to_datetime(["1970-01-01 02:00+01:00", None]),
            "duration": pd.to_timedelta(["1min", None]),
        }
    )
    expected = [
        [1, 2**40 + 1, np.nan, 0.5, 7, 1.5, 0, 86_400, 3600, 60],
        [0, np.nan, 1, *[np.nan] * 3, 1, *[np.nan] * 3],
    ]
    np.testing.assert_array_equal(as_tensor(frame, "X"), expected)


def test_types_are_kept_where_they_can_be():
    table = np.ones((3, 2), np.float32)
    assert as_tensor(pd.DataFrame(table, copy=False), "X").data_ptr() == table.ctypes.data
    dummies = pd.get_dummies(pd.DataFrame({"kind": list("aba")}))
    assert as_tensor(dummies, "X").dtype == torch.bool
    assert as_tensor(dummies.assign(size=table[:, 0]), "X").dtype == torch.float32
    assert as_tensor(pd.Series([1, 2], dtype="Int64"), "y").dtype == torch.int64


@pytest.mark.parametrize("column", [["1.5", "2"], pd.Categorical(["1.5", "2"]), [3, "1.5"]])
def test_text_is_refused_with_its_column(column):
    with pytest.raises(ValueError, match=r"column 'b' of X holds '1\.5'.*get_dummies"):
        as_tensor(pd.DataFrame({"a": [1, 2], "b": column}), "X")


def test_columns_are_matched_by_name_where_both_sides_have_names():
    frame = pd.DataFrame([[1, 2, 3]], columns=["b", "target", "a"])
    assert column_names(match_columns(frame, ["a", "b"], "X")) == ["a", "b"]
    unnamed = pd.DataFrame([[1, 2]])
    assert match_columns(unnamed[[1, 0]], [0, 1], "X").to_numpy().tolist() == [[1, 2]]
    for data, expected in [(unnamed, ["a", "b"]), (frame, [0, 1, 2]), (frame, None), (frame.to_numpy(), ["a"])]:
        assert match_columns(data, expected, "X") is data


def test_missing_and_repeated_names_are_refused():
    with pytest.raises(ValueError, match=r"X lacks the columns 'b' .* has 'B' instead"):
        match_columns(pd.DataFrame(columns=["a", "B"]), ["a", "b"], "X")
    with pytest.raises(ValueError, match="several are named 'a'"):
        match_columns(pd.DataFrame(columns=["a", "b", "a"]), ["a", "b"], "X")
