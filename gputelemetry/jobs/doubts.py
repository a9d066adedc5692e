"""What a set of job records leaves in doubt, and which export would settle it."""

import polars as pl

from gputelemetry.core.errors import quoted
from gputelemetry.core.tally import counted
from gputelemetry.jobs.gpu_log import logged_before_start


def doubts(runs: pl.DataFrame, log: pl.DataFrame) -> list[str]:
    """A note for each kind of doubt."""
    unnamed = runs.filter(pl.col("gpu_ids").is_null()) if log["gpu_ids"].count() else runs.clear()
    closed = runs.filter("is_end_inferred").join(runs, left_on=["job_id", "end"], right_on=["job_id", "start"])
    kinds = {
        "the records have no JobIDRaw, by which a prolog log knows array tasks and the parts of heterogeneous jobs."
        " Add it to sacct's -o.": unnamed.filter(pl.col("job_id_raw").is_null(), pl.col("job_id").str.contains("[_+]")),
        "the GPUs were logged before the start, so they may be an earlier run's and were not used. Export with sacct"
        " -D, and check the node's clock.": logged_before_start(unnamed, log),
        "no record tells when a run ended, so it is taken to last until the next began. Export with sacct"
        " -D.": closed.filter(pl.col("state") != "RESIZING"),
    }
    return [
        f"for {counted(jobs['job_id'].n_unique(), 'job')}, such as {quoted(jobs['job_id'].min())}, {doubt}"
        for doubt, jobs in kinds.items()
        if jobs.height
    ]
