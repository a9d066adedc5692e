"""The five things worth knowing about a fleet."""

from collections.abc import Iterator, Mapping

import polars as pl

from gputelemetry.core.tally import counted
from gputelemetry.core.text import figure, percent, printable

Tables = Mapping[str, pl.DataFrame]


def headlines(tables: Tables, recoverable_gpu_hours: float, is_lower_bound: bool) -> list[str]:
    """The first five that the data can support."""
    first = [*_hours(tables, is_lower_bound), *_recoverable(tables, recoverable_gpu_hours)]
    others = (_whom, _classes, _energy, _memory, _total_energy, _pipes, _coverage)
    return [*first, *(sentence for maker in others for sentence in maker(tables))][:5]


def _hours(tables: Tables, is_lower_bound: bool) -> Iterator[str]:
    shares = dict(tables["hours"].select("part", pl.col("share").fill_null(0)).iter_rows())
    jobs, hours = int(tables["allocation"]["jobs"].sum()), float(tables["hours"]["gpu_hours"].sum())
    yield (
        f"{counted(jobs, 'job')} held {figure(hours)} GPU-hours. The GPUs were seen at work for"
        f" {'at least ' * is_lower_bound}{percent(shares['busy'])} of that time;"
        f" {percent(shares['unobserved'])} was not observed."
    )


def _recoverable(tables: Tables, gpu_hours: float) -> Iterator[str]:
    advice = tables["findings"].filter(pl.col("about") == "job", pl.col("gpu_hours") > 0)
    if advice.height:
        top, share = advice.row(0, named=True), gpu_hours / float(tables["hours"]["gpu_hours"].sum())
        yield (
            f"Up to {figure(gpu_hours)} GPU-hours ({percent(share)}) could be recovered. The largest cause is"
            f" a job that {top['meaning']}: {figure(top['gpu_hours'])} GPU-hours in {counted(top['jobs'], 'job')}."
        )


def _whom(tables: Tables) -> Iterator[str]:
    if "users" in tables and (users := tables["users"]).height:
        top, hours = users.head(3), users["recoverable_gpu_hours"]
        share = percent(float(hours.head(3).sum()) / float(hours.sum()))
        yield (
            f"Talk first to {printable(', '.join(top['user']))}: their jobs hold {share} of the recoverable GPU-hours."
        )


def _classes(tables: Tables) -> Iterator[str]:
    known = tables["classes"].filter(pl.col("bound").is_in(["memory", "compute"])) if "classes" in tables else None
    if known is not None and known.height:
        memory = known.filter(bound="memory")
        jobs, hours = (percent(float(memory[name].sum()) / float(known[name].sum())) for name in ("jobs", "gpu_hours"))
        classified = counted(int(known["jobs"].sum()), "classified job")
        yield f"Of the {classified} that passed the filters, {jobs} are memory-bound, with {hours} of the GPU-hours."


def _energy(tables: Tables) -> Iterator[str]:
    if "energy_ratio" in tables:
        yield describe_ratio(tables["energy_ratio"])


def describe_ratio(table: pl.DataFrame) -> str:
    ratio, low, high = table.select("ratio", "low", "high").row(0)
    interval = f"ratio {ratio:.2f}, 95% confidence interval {low:.2f} to {high:.2f}"
    if low - 1e-9 <= 1 <= high + 1e-9:
        return (
            f"At equal GPU-hours, memory-bound and compute-bound jobs show no clear difference in energy ({interval})."
        )
    difference = f"{percent(abs(ratio - 1))} {'more' if ratio > 1 else 'less'}"
    return f"At equal GPU-hours, memory-bound jobs used {difference} energy than compute-bound ones ({interval})."


def _memory(tables: Tables) -> Iterator[str]:
    if "memory_requests" in tables:
        row = tables["memory_requests"].row(-1, named=True)
        yield (
            f"{percent(row['share_fitting_half'])} of the jobs that asked for {row['requested_gib']} GB"
            " peaked at half of it or less."
        )


def _total_energy(tables: Tables) -> Iterator[str]:
    if tables["allocation"]["kwh"].count():
        yield f"The jobs' GPUs used a measured {figure(float(tables['allocation']['kwh'].sum()))} kWh."


def _pipes(tables: Tables) -> Iterator[str]:
    if "pipes" in tables and (used := tables["pipes"].remove(pipes="none")).height:
        row = used.row(0, named=True)
        yield (
            f"Of the measured arithmetic pipes, the commonest use is {row['pipes']}, in"
            f" {percent(row['job_share'])} of jobs."
        )


def _coverage(tables: Tables) -> Iterator[str]:
    well = tables["coverage"].filter(coverage="95% or more")["job_share"].sum()
    yield f"{percent(float(well))} of jobs have samples for at least 95% of their time."
