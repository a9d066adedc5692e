"""How well power-cap forecasts real runs under real caps, each program being left out of the fit that judges it.

    python benchmarks/power_cap.py [FOLDER]

The runs are those of zzheng33/power_2 (A100) and zzheng33/EcoSched (H100), in ../shared/real/powercap. A case is one
program on one GPU count under one cap. Its truth is the mean of its repeats over the mean of the repeats under the
highest cap, each of which gives a forecast. It counts if over a quarter of those repeats' samples exceed the cap.
"""

import sys
from itertools import product
from pathlib import Path

import polars as pl

import gputelemetry as gt
from gputelemetry.api.power_cap import forecast
from gputelemetry.core.tally import Tally
from gputelemetry.datasets.trace import TraceDataset
from gputelemetry.files.period import Period
from gputelemetry.metrics.power_cap import Response
from gputelemetry.readers.inputs import find_inputs
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.trace import read_trace
from gputelemetry.whatif.power_cap import by_cap

FOLDER = Path(__file__).resolve().parents[2] / "shared/real/powercap"
CARDS = {"A100": "A100-PCIE-40GB", "H100": "H100 80GB HBM3"}
# P0 must stay under the lowest cap that a card takes, a quarter of its limit.
RESPONSES = [Response(*pair) for pair in product((0.2, 0.225), (0.225, 0.25, 0.275, 0.3, 0.325, 0.35))]
SETUP = ("card", "app", "gpus")
CASE = (*SETUP, "cap_w")
QUANTITIES = ("time", "energy")


def recordings(folder: Path, part: str) -> pl.DataFrame:
    tables = (
        pl.read_csv(folder / f"{card.lower()}_{part}.csv.gz", infer_schema_length=None).with_columns(card=pl.lit(card))
        for card in CARDS
    )
    return pl.concat(tables, how="diagonal_relaxed")


def binding_cases(runs: pl.DataFrame, samples: pl.DataFrame) -> pl.DataFrame:
    """A row for each case and uncapped `run`, with the true ratios."""
    watts = samples.group_by("run", "gpu").agg(pl.mean("power_w")).group_by("run").agg(pl.sum("power_w"))
    runs = runs.join(watts, on="run").with_columns(pl.col("gpus").fill_null(1), cap_w=pl.col("gpu_cap_w").cast(float))
    is_uncapped = pl.col("cap_w") == pl.max("cap_w").over(SETUP)
    means = runs.group_by(CASE).agg(
        "run", time=pl.mean("trace_s"), energy=(pl.col("trace_s") * pl.col("power_w")).mean()
    )
    cases = means.filter(~is_uncapped).drop("run").join(means.filter(is_uncapped), on=SETUP, suffix="_uncapped")
    cases = cases.select(*CASE, "run", *(pl.col(name) / pl.col(f"{name}_uncapped") for name in QUANTITIES)).explode(
        "run"
    )
    above = cases.join(samples, on="run").group_by(CASE).agg(share=(pl.col("power_w") > pl.col("cap_w")).mean())
    return cases.join(above.filter(pl.col("share") > 0.25), on=CASE, how="semi")


def as_jobs(samples: pl.DataFrame) -> pl.DataFrame:
    """Each run as four jobs: whole, and with samples 10 s apart that start at 0, 3 and 6 s."""
    elapsed = pl.col("elapsed_s")
    versions = [samples.with_columns(job_id=pl.format("{} full", "run"))]
    for offset in (0, 3, 6):
        tick = (elapsed - offset) // 10
        sparse = samples.filter(elapsed >= offset, elapsed == elapsed.min().over("run", tick))
        versions.append(sparse.with_columns(elapsed_s=10 * tick, job_id=pl.format("{} {}", "run", pl.lit(offset))))
    model = pl.col("card").replace(CARDS)
    return pl.concat(versions).select("job_id", "gpu", "power_w", time=elapsed, node="job_id", gpu_model=model)


def errors_of_each_response(folder: Path) -> pl.DataFrame:
    """A row for each response, case and rate, with the relative errors in `time` and `energy`."""
    samples = recordings(folder, "samples")
    cases = binding_cases(recordings(folder, "runs"), samples)
    results = []
    for (card,), own in cases.partition_by("card", as_dict=True).items():
        jobs, caps = as_jobs(samples.join(own, on="run", how="semi")), own["cap_w"].unique().to_list()
        dataset = TraceDataset(read_trace(find_inputs(jobs), ReadOptions(), Tally()), None)
        allocation, table = dataset.allocation(Period()), gt.characterize(jobs, findings=False)
        for response in RESPONSES:
            ratios = by_cap(forecast(dataset, allocation, table, caps, None, response=response), caps)
            results.append(ratios.with_columns(card=pl.lit(card), response=pl.lit(repr(response))))
    run, version = (pl.col("job_id").str.split(" ").list[at] for at in (0, 1))
    judged = pl.concat(results).with_columns(run=run, is_full_rate=version == "full").join(cases, on=["run", "cap_w"])
    return judged.group_by("response", *CASE, "is_full_rate").agg(
        *((pl.col(f"{name}_ratio") / pl.col(name) - 1).abs().mean().alias(name) for name in QUANTITIES),
        *((1 / pl.col(name) - 1).abs().mean().alias(f"{name}_if_unchanged") for name in QUANTITIES),
    )


def best_response(errors: pl.DataFrame) -> str:
    """The one with the least mean error at the full rate, in time plus energy, the two cards counting alike."""
    cards = errors.filter("is_full_rate").group_by("response", "card").agg(error=pl.mean("time") + pl.mean("energy"))
    return cards.group_by("response").agg(pl.mean("error")).sort("error", "response")["response"][0]


def measure(folder: Path = FOLDER) -> tuple[str, pl.DataFrame]:
    """The fit to all programs; and for each card and rate, the errors on programs that the fit had not seen."""
    # bert_large on one card and bert on the other are one program.
    errors = errors_of_each_response(folder).with_columns(
        program=pl.col("app").str.to_lowercase().str.split("_").list[0]
    )
    unseen = pl.concat(
        errors.filter(program=program, response=best_response(errors.filter(pl.col("program") != program)))
        for program in errors["program"].unique()
    )
    summary = unseen.group_by("card", "is_full_rate").agg(
        pl.mean(*QUANTITIES),
        pl.max(*QUANTITIES).name.prefix("worst_"),
        pl.mean("^.*_if_unchanged$"),
        programs=pl.col("app").n_unique(),
        cases=pl.len(),
        deepest_cap_w=pl.min("cap_w"),
    )
    return best_response(errors), summary.sort("card", ~pl.col("is_full_rate"))


if __name__ == "__main__":
    fit, summary = measure(*map(Path, sys.argv[1:]))
    print(f"Fitted to all programs: {fit}")
    with pl.Config(tbl_cols=-1, tbl_width_chars=200, float_precision=3, tbl_hide_column_data_types=True):
        print(summary)
