"""Rows that waited on disk come back once each, in even parts."""

from itertools import pairwise

import polars as pl

from gputelemetry.samples.spill import between, even_cuts, read_spills, write_spills


def test_rows_crowded_into_a_moment_of_the_range_come_back_in_even_parts(tmp_path):
    frames = [pl.DataFrame({"time": range(first, 5300, 3)}) for first in (5000, 5001, 5002)]
    spills = write_spills(frames, tmp_path)
    cuts = even_cuts(read_spills(spills, 0, 10**6), 300, 120, 0, 10**6)
    parts = [pl.concat(between(read_spills(spills, *span), *span))["time"].sort().to_list() for span in pairwise(cuts)]
    assert parts == [list(range(first, first + 100)) for first in (5000, 5100, 5200)]


def test_only_frames_that_reach_into_the_time_are_read(tmp_path):
    spills = write_spills([pl.DataFrame({"time": times}) for times in ([1, 4], [5, 2], [7], [8, 9])], tmp_path)
    assert [frame["time"].to_list() for frame in read_spills(spills, 5, 8)] == [[5, 2], [7]]
