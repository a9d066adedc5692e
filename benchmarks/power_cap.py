"""Measure how well power-cap forecasts real runs under real caps.

    python benchmarks/power_cap.py [FOLDER]    # by default ../shared/real

The runs are those of zzheng33/power_2 (A100 of 250 W), AyeshaAfzal91/GPU-Energy-Sweetspot (A100 of 400 W),
zzheng33/EcoSched (H100) and tanish111/Adaptive-GPU-Power-Capping (RTX 4000 Ada). A case is one program on one GPU count
under one cap. Its truth is the mean of its repeats over the mean of the repeats under the highest cap, each of which
gives a forecast. It counts if over a quarter of those repeats' samples exceed the cap. The runs of ml-energy/zeus, on a
V100 and an A40, are in no fit; they have only a mean power, and test the range for an untested card.
"""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

import gputelemetry as gt
from gputelemetry.api.power_cap import forecast
from gputelemetry.core.tally import Tally
from gputelemetry.datasets.trace import TraceDataset
from gputelemetry.files.period import Period
from gputelemetry.readers.inputs import find_inputs
from gputelemetry.readers.options import ReadOptions
from gputelemetry.readers.trace import read_trace
from gputelemetry.whatif.power_cap import by_cap, for_one_job
from gputelemetry.whatif.tested_cards import TESTED, CappedCard

REAL = Path(__file__).resolve().parents[2] / "shared/real"
# Only the knee is fitted here. The exponent is one for all cards, and only caps far below the knee tell P0.
KNEES = [share / 40 for share in range(16, 31)]
SETUP = ("app", "gpus")
CASE = (*SETUP, "cap_w")
QUANTITIES = ("time", "energy")
NOTABLE = 0.02  # a change of energy that is more than rounding
NOISE = 0.03  # between repeats of one run


class Recording(NamedTuple):
    """One card's runs: `samples` of the uncapped ones, and the `cases` that each of those must forecast."""

    gpu_model: str | None
    limit_w: int
    samples: pl.DataFrame
    cases: pl.DataFrame


def _recording(gpu_model: str, limit_w: int, runs: pl.DataFrame, samples: pl.DataFrame) -> Recording:
    """Find the cases in which the cap binds, among runs that have `run`, `CASE`, `time` and `energy`."""
    runs = runs.with_columns(pl.col("cap_w", *QUANTITIES).cast(float))
    is_uncapped = pl.col("cap_w") == pl.max("cap_w").over(SETUP)
    means = runs.group_by(CASE).agg("run", pl.mean(*QUANTITIES))
    cases = means.filter(~is_uncapped).drop("run").join(means.filter(is_uncapped), on=SETUP, suffix="_uncapped")
    ratios = (pl.col(name) / pl.col(f"{name}_uncapped") for name in QUANTITIES)
    cases = cases.select(*CASE, "run", *ratios).explode("run")
    samples = samples.select("run", "gpu", "elapsed_s", "power_w")
    above = cases.join(samples, on="run").group_by(CASE).agg(share=(pl.col("power_w") > pl.col("cap_w")).mean())
    cases = cases.join(above.filter(pl.col("share") > 0.25), on=CASE, how="semi")
    return Recording(gpu_model, limit_w, samples.join(cases, on="run", how="semi"), cases)


def _read(path: Path) -> pl.DataFrame:
    return pl.read_csv(path, infer_schema_length=None)


def _traced(folder: Path, prefix: str, gpu_model: str, limit_w: int) -> Recording:
    runs, samples = (_read(folder / f"{prefix}_{part}.csv.gz") for part in ("runs", "samples"))
    watts = samples.group_by("run", "gpu").agg(pl.mean("power_w")).group_by("run").agg(pl.sum("power_w"))
    runs = runs.join(watts, on="run").with_columns(
        gpus=pl.col("gpus").fill_null(1) if "gpus" in runs.columns else 1,
        cap_w="gpu_cap_w",
        time="trace_s",
        energy=pl.col("trace_s") * pl.col("power_w"),
    )
    return _recording(gpu_model, limit_w, runs, samples)


def _ada(folder: Path) -> Recording:
    run = pl.format("{}_{}", "app", "gpu_cap_w")
    runs, samples = (_read(folder / f"ada_{part}.csv.gz").with_columns(run=run) for part in ("runs", "samples"))
    runs = runs.with_columns(gpus=1, cap_w="gpu_cap_w", time="runtime_s", energy="energy_j")
    return _recording("NVIDIA RTX 4000 Ada Generation", 130, runs, samples.with_columns(gpu=0))


def _amber(folder: Path) -> Recording:
    runs = _read(folder / "amber_elapsed.csv").with_columns(
        app="program", run="program", gpus=1, time="elapsed_s", energy=None
    )
    samples = pl.concat(
        _read(folder / f"amber_{app.lower()}_400w_excerpt.csv").select(
            run=pl.lit(app), gpu=0, elapsed_s=pl.int_range(pl.len()) / 10, power_w=pl.nth(1).str.strip_chars(" W")
        )
        for app in runs["app"].unique()
    )
    return _recording("A100-SXM4-40GB", 400, runs, samples.cast({"power_w": float}))


def _zeus(real: Path, gpu: str) -> Recording:
    workload = pl.concat_str("dataset", "network", "batch_size", "optimizer", separator="/").str.replace_all(" ", "")
    runs = _read(real / f"training/power_limit_{gpu}.csv").with_columns(app=workload, run=workload, gpus=1)
    runs = runs.with_columns(
        cap_w="power_limit", time="time_per_epoch", energy=pl.col("time_per_epoch") * pl.col("average_power")
    )
    limit_w = runs["cap_w"].max()
    means = runs.filter(cap_w=limit_w).group_by("run").agg(power_w=pl.mean("average_power"))
    samples = means.with_columns(gpu=0, elapsed_s=[0, 1]).explode("elapsed_s")
    return _recording("", limit_w, runs.join(means, on="run", how="semi").unique(), samples)._replace(gpu_model=None)


def recordings(real: Path) -> dict[CappedCard, Recording]:
    folder = real / "powercap"
    a100, h100 = _traced(folder, "a100", "A100-PCIE-40GB", 250), _traced(folder, "h100", "H100 80GB HBM3", 700)
    return dict(zip(TESTED, (a100, _amber(folder), h100, _ada(folder)), strict=True))


def _as_jobs(recording: Recording, *, with_sparse: bool) -> pl.DataFrame:
    """Make each run a job; `with_sparse`, also three whose samples are 10 s apart, and start at 0, 3 and 6 s."""
    samples, elapsed = recording.samples, pl.col("elapsed_s")
    versions = [samples.with_columns(job_id=pl.format("{} full", "run"))]
    for offset in (0, 3, 6) if with_sparse else ():
        tick = (elapsed - offset) // 10
        sparse = samples.filter(elapsed >= offset, elapsed == elapsed.min().over("run", tick))
        versions.append(sparse.with_columns(elapsed_s=10 * tick, job_id=pl.format("{} {}", "run", pl.lit(offset))))
    model = pl.lit(recording.gpu_model, pl.String)
    return pl.concat(versions).select("job_id", "gpu", "power_w", time=elapsed, node="job_id", gpu_model=model)


def forecasts(recording: Recording, cards: list[CappedCard], *, with_sparse: bool = False) -> Iterator[pl.DataFrame]:
    """Yield, as if each of `cards` were the only one tested, the rows of `by_cap` beside each case's truth."""
    jobs, caps = _as_jobs(recording, with_sparse=with_sparse), recording.cases["cap_w"].unique().to_list()
    dataset = TraceDataset(read_trace(find_inputs(jobs), ReadOptions(), Tally()), None)
    allocation = dataset.allocation(Period())
    with warnings.catch_warnings(action="ignore", category=gt.TelemetryWarning):
        table = gt.characterize(jobs, findings=False)
    run, version = (pl.col("job_id").str.split(" ").list[at] for at in (0, 1))
    for card in cards:
        rows = by_cap(forecast(dataset, allocation, table, caps, recording.limit_w, cards=[card]), caps)
        yield rows.with_columns(run=run, is_full_rate=version == "full").join(recording.cases, on=["run", "cap_w"])


def _errors(rows: pl.DataFrame) -> pl.DataFrame:
    """Give a row for each case and rate, with the model's relative errors, whether or not users are shown its ratio."""
    return rows.group_by(*CASE, "is_full_rate").agg(
        *((pl.col(f"{name}_ratio") / pl.col(name) - 1).abs().mean().alias(name) for name in QUANTITIES),
        *((1 / pl.col(name) - 1).abs().mean().alias(f"{name}_if_unchanged") for name in QUANTITIES),
    )


def _errors_of_each_knee(card: CappedCard, recording: Recording) -> pl.DataFrame:
    responses = [card.response._replace(knee=knee) for knee in KNEES]
    is_long = recording.samples["elapsed_s"].max() > 30
    tried = forecasts(recording, [card._replace(response=each) for each in responses], with_sparse=is_long)
    return pl.concat(
        _errors(rows).with_columns(pl.col("gpus").cast(int), card=pl.lit(card.name), knee=each.knee)
        for each, rows in zip(responses, tried, strict=True)
    )


def _best_knees(errors: pl.DataFrame) -> pl.DataFrame:
    """Give each card's knee with the least mean error at the full rate, in time plus energy."""
    error = pl.sum_horizontal(pl.mean(*QUANTITIES))
    means = errors.filter("is_full_rate").group_by("card", "knee").agg(error=error)
    return means.sort("error", "knee").unique("card", keep="first").drop("error")


def measure(real: Path = REAL) -> pl.DataFrame:
    """Give for each card and rate the fit to all programs, and the errors on programs that the fit had not seen."""
    errors = pl.concat(_errors_of_each_knee(*pair) for pair in recordings(real).items())
    # bert_large on one card and bert on another are one program.
    errors = errors.with_columns(program=pl.col("app").str.to_lowercase().str.split("_").list[0])
    unseen = pl.concat(
        errors.filter(program=program).join(
            _best_knees(errors.filter(pl.col("program") != program)), on=["card", "knee"]
        )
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
    return summary.join(_best_knees(errors), on="card").sort("card", ~pl.col("is_full_rate"))


def claims(recording: Recording, card: CappedCard) -> dict[str, float | None]:
    """Count the cases by what users are shown. A saving is promised by a range under 1, or by a notable ratio."""
    (rows,) = forecasts(recording, [card])
    shown = for_one_job(rows, None).hstack(rows.select(*SETUP, *QUANTITIES))
    is_promised = (pl.col("energy_high") < 1) | (pl.col("energy_ratio") <= 1 - NOTABLE)
    cases = shown.group_by(CASE).agg(
        rose=pl.first("energy") >= 1 + NOTABLE,
        promised=is_promised.any(),
        null=pl.col("energy_ratio").has_nulls(),
        **{
            f"{name}_in_range": pl.col(name)
            .is_between(pl.col(f"{name}_low") * (1 - NOISE), pl.col(f"{name}_high") * (1 + NOISE))
            .mean()
            for name in QUANTITIES
        },
    )
    wrongly = (pl.col("rose") & pl.col("promised")).sum()
    counts = cases.select(pl.sum("null", "rose"), pl.mean("^.*_in_range$"), cases=pl.len(), wrongly_promised=wrongly)
    return counts.row(0, named=True)


def all_claims(real: Path) -> pl.DataFrame:
    """Give the `claims` of each tested card, by its name and as an unnamed card; and of the cards in no fit."""
    rows = []
    for card, recording in recordings(real).items():
        rows.append({"card": card.name, "named": True, **claims(recording, card)})
        rows.append({"card": card.name, "named": False, **claims(recording._replace(gpu_model=None), card)})
    rows += [{"card": gpu.upper(), "named": False, **claims(_zeus(real, gpu), TESTED[0])} for gpu in ("v100", "a40")]
    return pl.DataFrame(rows)


def summary_rows(real: Path) -> list[tuple[str, str]]:
    """Give two rows of what was measured and its result: the savings wrongly promised, and the errors."""
    counts = {card: claims(recording, card) for card, recording in recordings(real).items()}
    promises = [
        f"{own['wrongly_promised']} of {own['rose']} on the {card.name}" for card, own in counts.items() if own["rose"]
    ]
    means = measure(real).filter("is_full_rate", pl.col("card").str.contains("^[AH]100")).drop_nulls("energy")
    errors = [f"{card}: {time:.1%}, {energy:.1%}" for card, time, energy in means.select("card", *QUANTITIES).rows()]
    return [
        ("powercap: a saving promised where energy rose by 2% or more", "; ".join(promises)),
        ("powercap: mean errors in time and energy on the A100 and H100", "; ".join(errors)),
    ]


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else REAL
    with pl.Config(tbl_cols=-1, tbl_rows=-1, tbl_width_chars=200, float_precision=3, tbl_hide_column_data_types=True):
        print(measure(folder))
        print(all_claims(folder))
