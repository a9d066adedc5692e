"""Terms on their way from polars to numpy."""

import numpy as np
import polars as pl
import pytest

from gputelemetry.metrics.folding import term_values
from gputelemetry.metrics.folding.segments import Segments


@pytest.mark.parametrize("rows_worth_arrow", [0, 1000])
@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64, pl.Int64])
def test_nulls_are_found_in_any_slice(dtype, rows_worth_arrow, monkeypatch):
    monkeypatch.setattr(term_values, "_ROWS_WORTH_ARROW", rows_worth_arrow)
    whole = pl.Series([None if row % 7 == 0 else row for row in range(40)], dtype=dtype)
    for term in (whole, whole[3:30], whole[9:], pl.concat([whole[:5], whole[11:]], rechunk=False)):
        assert term_values.TermValues.of(term).missing.tolist() == term.is_null().arg_true().to_list()
        assert term_values.TermValues.of(term).filled(-1)[:-1].tolist() == term.fill_null(-1).to_list()
    assert whole.null_count() == 6


@pytest.mark.parametrize("null_share", [0, 0.01, 0.6])
@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64, pl.Int64, pl.Int16, pl.Boolean])
def test_folds_of_a_long_term_are_those_of_polars(dtype, null_share):
    rng = np.random.default_rng(0)
    term = (
        pl.Series("x", rng.integers(0, 9, 60_000)).cast(dtype).set(pl.Series(rng.random(60_000) < null_share), None)[3:]
    )
    first = np.array([0, 7, 8, 500, 40_000])
    end = np.array([5, 8, 400, 40_000, len(term)])
    weights = rng.integers(1, 5, len(term)).astype(float)
    terms, hows = term.to_frame().with_columns(time=0), ("sum", "count", "add", "max", "min")
    folds = Segments(first, end, {}).folds({"x": set(hows)}, terms, {"span_s": weights})
    for at, (a, b) in enumerate(zip(first, end, strict=True)):
        own, weight = term[a:b].cast(pl.Float64), pl.Series(weights[a:b])
        expected = [(own * weight).sum(), weight.filter(own.is_not_null()).sum(), own.sum(), own.max(), own.min()]
        assert pl.Series([folds[f"x_{how}"][at] for how in hows], dtype=pl.Float64).fill_nan(None).to_list() == expected


@pytest.mark.parametrize("known_share", [0.0001, 0.5, 1])
def test_the_first_and_last_time_at_which_something_holds(known_share):
    rng = np.random.default_rng(0)
    terms = pl.DataFrame({"time": np.arange(60_000) * 3, "holds": rng.random(60_000) < known_share})
    first, end = np.array([0, 7, 8, 8, 500, 40_000]), np.array([5, 8, 8, 400, 40_000, 60_000])
    folds = Segments(first, end, {}).folds({"holds": {"first", "last"}}, terms, {"span_s": np.ones(60_000)})
    for how in ("first", "last"):
        expected = [getattr(terms[a:b].filter("holds")["time"], how)() for a, b in zip(first, end, strict=True)]
        assert pl.Series(folds[f"holds_{how}"]).fill_nan(None).to_list() == expected
