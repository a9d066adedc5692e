"""Make job records of the fields of `sacct` output."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl

from gputelemetry import limits
from gputelemetry.errors import TelemetryError, place, quoted
from gputelemetry.hosts import short_host
from gputelemetry.jobs import hostlist, tres
from gputelemetry.jobs.sacct_text import read_fields
from gputelemetry.readers.source import Source
from gputelemetry.readers.times import AmbiguousDateError, TimeText, localize
from gputelemetry.schema import JOB_RECORDS, SECOND, TIME, conform
from gputelemetry.tally import Tally, counted

# The start as it was written lets a record that is read again, in the right zone, replace its earlier self.
STORED_RECORDS = pl.Schema({**JOB_RECORDS, "start_as_written": pl.String()})

STEP, NEVER_RAN, NO_GPUS = ROUTINE_REASONS = ("a step of a job", "never ran", "had no GPUs")

_NO_TIME = ("Unknown", "None", "", "0", "N/A")
_OPTIONAL = "jobid jobidraw cluster user account jobname partition qos state constraints end elapsed elapsedraw"


def read_sacct(path: Path, tz: str | None, tally: Tally) -> pl.DataFrame:
    """Read the records of the GPU jobs that ran, and count the others by reason."""
    with Source(path) as source:
        fields = read_fields(source, tally)
        if source.cut_short:
            tally.note(f"{path}: the compressed file is cut short; what came before the cut was read.")
    fields = fields.with_columns(pl.lit("").alias(name) for name in _OPTIONAL.split() if name not in fields.columns)
    fields = fields.with_columns(pl.col(_OPTIONAL.split()).replace("", None))
    fields = fields.with_columns(job_id=pl.coalesce("jobid", "jobidraw"))

    def without(records: pl.DataFrame, reason: pl.Expr, *, is_fault: bool = True) -> pl.DataFrame:
        records = records.with_columns(reason=reason)
        for (why,), unfit in records.drop_nulls("reason").group_by("reason", maintain_order=True):
            example = place(path, unfit["line"][0]) if is_fault else None
            tally.set_aside(tally.records_set_aside, why, unfit.height, example)
        return records.filter(pl.col("reason").is_null())

    def because(condition: pl.Expr, reason: str) -> pl.Expr:
        return pl.when(condition).then(pl.lit(reason))

    never_ran = pl.col("start").is_in(_NO_TIME) | pl.col("nodelist").is_in(["None assigned", ""])
    fields = without(fields, because(pl.col("job_id").is_null(), "no job id"))
    fields = without(fields, because(pl.col("job_id").str.contains(r"\."), STEP), is_fault=False)
    fields = without(fields, because(never_ran, NEVER_RAN), is_fault=False)

    given = "alloctres" if "alloctres" in fields.columns else "reqtres"
    gpus = pl.Struct({"gpus": pl.Int32(), "gpu_model": pl.String()})
    fields = without(_parsed(fields, given, _gpus, gpus), pl.col("problem")).unnest("value")
    fields = without(fields, because(pl.col("gpus") == 0, NO_GPUS), is_fault=False)
    fields = without(_parsed(fields, "nodelist", _hosts, pl.List(pl.String)), pl.col("problem"))
    fields = fields.rename({"value": "hosts"}).with_columns(start_as_written="start", written_end="end")
    fields = _parsed(fields, "constraints", tres.hbm_requested_mib, pl.Float64())

    fields = _with_times(fields, path, tz, tally)
    has_end = ~pl.col("written_end").is_in(_NO_TIME)
    unreadable = pl.col("start").is_null() | (pl.col("end").is_null() & has_end)
    fields = without(fields, because(unreadable, "start or end unreadable, or outside 2000-2099"))
    fields = without(fields, because(pl.col("end") < pl.col("start"), "ends before it starts"))
    tally.job_records += fields.height
    records = fields.with_columns(
        pl.col("start", "end").cast(TIME),
        job_id_raw="jobidraw",
        name="jobname",
        state=pl.col("state").str.extract(r"^([A-Za-z_]+)").str.to_uppercase(),
        nodes=pl.col("hosts").list.len(),
        hbm_requested_mib="value",
    )
    return conform(records, STORED_RECORDS)


def _gpus(text: str) -> dict[str, Any]:
    return dict(zip(("gpus", "gpu_model"), tres.gpus_in(text), strict=True))


def _hosts(text: str) -> list[str]:
    return [short_host(host) for host in hostlist.expand(text)]


def _parsed(fields: pl.DataFrame, name: str, parse: Callable[[str], Any], dtype: pl.DataType) -> pl.DataFrame:
    """Add the parsed `value` of a field, or the `problem` with it. Each distinct text is parsed once."""
    texts = fields[name].drop_nulls().unique()
    values, problems = [], list[str | None]()
    for text in texts:
        try:
            value, problem = parse(text), None
        except ValueError as error:
            value, problem = None, str(error)
        values.append(value)
        problems.append(problem)
    parsed = pl.DataFrame([texts, pl.Series("value", values, dtype), pl.Series("problem", problems, pl.String)])
    return fields.drop("problem", strict=False).join(parsed, on=name, how="left", maintain_order="left")


def _with_times(fields: pl.DataFrame, path: Path, tz: str | None, tally: Tally) -> pl.DataFrame:
    """Turn `start` and `end` into instants. In the hour that repeats, the elapsed time chooses between two."""
    both = pl.concat([fields["start"], fields["end"]])
    earliest, latest = _instants(both.set(both.is_in(_NO_TIME), None), fields, path, tz)
    starts = [instants.head(fields.height) for instants in (earliest, latest)]
    ends = [instants.tail(fields.height) for instants in (earliest, latest)]
    elapsed = fields.select(_elapsed_s() * SECOND).to_series()

    start, end = starts[0], ends[0]
    ties = pl.repeat(False, fields.height, eager=True)
    for other_start, other_end in ((starts[0], ends[1]), (starts[1], ends[0]), (starts[1], ends[1])):
        misfit, other_misfit = _misfit(end - start, elapsed), _misfit(other_end - other_start, elapsed)
        better = (other_misfit < misfit).fill_null(False)
        differs = ((other_start != start) | (other_end != end)).fill_null(False)
        ties = ~better & (ties | ((other_misfit == misfit).fill_null(True) & differs))
        start, end = other_start.zip_with(better, start), other_end.zip_with(better, end)
    if ties.any():
        unsure = fields.filter(ties)
        tally.note(
            f"{place(path, unsure['line'][0])}: {counted(unsure.height, 'job')}, such as {unsure['job_id'][0]},"
            " could lie in either pass of the hour that repeats when daylight saving ends; the first was"
            " taken. Export with SLURM_TIME_FORMAT=%s to be sure."
        )
    has_ended = fields["end"].is_null() & ~fields["state"].is_in(["RUNNING", "SUSPENDED"]).fill_null(False)
    return fields.with_columns(start=start, end=(start + elapsed).zip_with(has_ended, end))


def _misfit(duration: pl.Series, elapsed: pl.Series) -> pl.Series:
    return (duration - elapsed).abs().fill_null(0) + (duration < 0).cast(pl.Int64) * 10**12


def _instants(text: pl.Series, fields: pl.DataFrame, path: Path, tz: str | None) -> tuple[pl.Series, pl.Series]:
    """The earliest and the latest instant that each time can mean."""

    def line_of(mask: pl.Series) -> int:
        return int(fields["line"][mask.arg_true()[0] % fields.height])

    if (relative := text.str.contains(r"^(\d\d:\d\d:\d\d|(Ystday|Tomorr|[A-Z][a-z]{2}|\d+ \w{3}) \d\d:\d\d)$")).any():
        cause = f"the time {quoted(text.filter(relative)[0])} is in Slurm's relative format, which has no date."
        raise TelemetryError(cause, "Export with SLURM_TIME_FORMAT=%s.", path, line_of(relative))
    epoch = text.str.extract(r"^(\d{9,10})(?:\.0*)?$").cast(pl.Int64, strict=False) * SECOND
    try:
        parsed = TimeText().parse(text.set(epoch.is_not_null(), None))
    except AmbiguousDateError as error:
        cause = f"the date in {quoted(error)} could have the day or the month first."
        raise TelemetryError(cause, "Export with SLURM_TIME_FORMAT=%s.", path) from error
    stated = epoch.fill_null(parsed["wall"].dt.epoch("us") - parsed["offset"])
    zoneless = parsed["wall"].is_not_null() & stated.is_null()
    if tz is None and zoneless.any():
        cause = f"the time {quoted(text.filter(zoneless)[0])} has no zone, and sacct writes local times."
        cure = "Give the zone that sacct ran in with --tz, such as --tz UTC or --tz America/Los_Angeles."
        raise TelemetryError(cause, cure, path, line_of(zoneless))
    earliest, latest = (
        stated.fill_null(localize(parsed["wall"], tz or "UTC", which)) for which in ("earliest", "latest")
    )
    stray = ~earliest.is_between(limits.EARLIEST_US, limits.LATEST_US, closed="left").fill_null(False)
    return earliest.set(stray, None), latest.set(stray, None)


def _elapsed_s() -> pl.Expr:
    parts = pl.col("elapsed").str.extract_groups(r"^(?:(\d{1,4})-)?(?:(\d{1,4}):)?(\d\d?):(\d\d)$")
    days, hours, minutes, seconds = (parts.struct[at].cast(pl.Int64, strict=False) for at in range(4))
    written = ((days.fill_null(0) * 24 + hours.fill_null(0)) * 60 + minutes) * 60 + seconds
    return pl.coalesce(pl.col("elapsedraw").cast(pl.Int32, strict=False).cast(pl.Int64), written)
