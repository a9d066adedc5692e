"""Terms on their way from polars to numpy."""

import polars as pl
import pytest

from gputelemetry.engine import column


@pytest.mark.parametrize("rows_worth_arrow", [0, 1000])
@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64, pl.Int64])
def test_nulls_are_found_in_any_slice(dtype, rows_worth_arrow, monkeypatch):
    monkeypatch.setattr(column, "_ROWS_WORTH_ARROW", rows_worth_arrow)
    whole = pl.Series([None if row % 7 == 0 else row for row in range(40)], dtype=dtype)
    for term in (whole, whole[3:30], whole[9:], pl.concat([whole[:5], whole[11:]], rechunk=False)):
        assert column.Column(term).missing.tolist() == term.is_null().arg_true().to_list()
        assert column.Column(term).filled(-1).tolist() == term.fill_null(-1).to_list()
    assert whole.null_count() == 6
