"""Show what the limiter and the findings make of other people's recordings, at the full rate and resampled.

python benchmarks/diagnosis.py ../shared/real [--verdicts]
"""

import argparse
import csv
import runpy
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

import gputelemetry as gt
from gputelemetry.report.verdict import as_text

LIMITERS = {
    "h100/h100x8_grad_accum.csv.gz": "compute",
    "h100/h100x8_tp_pp_node0.csv.gz": "communication",
    "h100/h100x8_tp_pp_node1.csv.gz": "communication",
    "limiters/h100x8_fsdp_cpu_offload.csv.gz": "host",
    "h100/h100x8_train_infer_split.csv.gz": "imbalance",
    "dcgmi/a100_mnist_train.txt": "host",
    "dcgmi/a100_square_131072x1.txt": "small_kernels",
}
CHECKPOINTED = (
    "pauses/h100x8_checkpoint_every_10.csv.gz",
    "pauses/h100x8_checkpoint_every_500.csv.gz",
    "wild/h100x8_no_index.csv.gz",
)
# The seconds of a step, by the authors' logs.
STEPS = {
    "h100/h100x8_grad_accum.csv.gz": 5.9,
    "limiters/h100x8_fsdp_cpu_offload.csv.gz": 3.6,
    "h100/h100x8_train_infer_split.csv.gz": 0.44,
}
# A coarser sampler may lose a finding. It may also find one of a pair for the other, since both are about pauses.
_PAUSES = {"bursty", "underfed"}
_FOLDERS = (
    "h100",
    "limiters",
    "dcgmi",
    "known",
    "nvidia-smi",
    "nersc",
    "tegrastats",
    "prometheus",
    "wild",
    "runs-a100",
)


def resamplings(samples: pl.DataFrame, seconds: int, offsets: int) -> pl.DataFrame:
    """Give what a sampler with that interval would have read, as points and as means, from several offsets.

    Each is a job on a node of its own, named as in "10 s points 3".
    """
    elapsed = (pl.col("time") - pl.col("time").min().over("gpu")).dt.total_microseconds() / 1e6
    gauges, latest = pl.col(pl.Float32), pl.col("^(energy_j|throttle_reasons|gpu_model)$")
    runs = []
    for offset in range(offsets):
        steps = (
            samples.with_columns(step=(elapsed / seconds - offset / offsets).floor())
            .filter(pl.col("step") >= 0)
            .group_by("gpu", "step")
        )
        time = pl.lit(samples["time"].min()) + pl.duration(seconds=pl.col("step") * seconds)
        for how, values in (("points", gauges.first()), ("means", gauges.mean())):
            name = pl.lit(f"{seconds} s {how} {offset}")
            runs.append(steps.agg(values, latest.first()).with_columns(time=time, node=name, job_id=name).drop("step"))
    return pl.concat(runs)


def advice(job: dict) -> set[str]:
    return {finding["id"] for finding in job["finding_details"] if finding["about"] != "data"}


def stories(path: Path, offsets: int = 10) -> pl.DataFrame:
    """Give a row for the full rate and for each resampling, with its `limiter` and the `new` advice that it brings."""
    samples = gt.read(path)
    whole = gt.classify(samples).to_dict()
    allowed = advice(whole) | (_PAUSES if advice(whole) & _PAUSES else set())
    rows = [(None, whole["limiter"], sorted(advice(whole)))]
    coarser = pl.concat(resamplings(samples, seconds, offsets) for seconds in (1, 10, 30))
    for job in gt.characterize(coarser).to_dicts():
        rows.append((int(job["job_id"].split()[0]), job["limiter"], sorted(advice(job) - allowed)))
    return pl.DataFrame(rows, {"seconds": pl.Int64, "limiter": pl.String, "new": pl.List(pl.String)}, orient="row")


def runs_with_little_dram(folder: Path) -> pl.DataFrame:
    """Give the rows of the runs whose DRAM is under 20% busy at its running level, Σd² / Σd."""
    jobs = gt.characterize(folder, extra={"dram_squared": pl.col("dram_active") ** 2})
    return jobs.filter(pl.col("dram_squared_mean") <= 0.2 * pl.col("dram_active_mean"))


def misadvised(servers: pl.DataFrame) -> int:
    texts = servers["finding_details"].explode().struct["advice"]
    return int(texts.str.contains("(?i)built|build|end the job").sum())


def servers(real: Path, store: Path) -> pl.DataFrame:
    samples, pods = (real / f"fleet/alibaba_genai_{name}.csv.gz" for name in ("samples", "pods"))
    return gt.characterize(gt.ingest(samples, store, jobs=pods))


def labelled(folder: Path) -> Iterator[tuple[set[str], gt.JobProfile]]:
    """Yield each model-labelled run, after the limiters that its label allows."""
    for run in csv.DictReader((folder / "labels.tsv").read_text().splitlines(), delimiter="\t"):
        words = run["options"].split()
        options = dict(zip(words[::2], words[1::2], strict=True))
        interval = float(options["--interval"]) if "--interval" in options else None
        job = gt.classify(folder / run["file"], interval=interval, only_gpus=options.get("--only-gpus"))
        yield set(run["limiter"].split("|")), job


def labelled_scores(folder: Path) -> list[int]:
    """Count the runs, and those whose label is the likeliest, is a candidate, and is contradicted by `limiter`."""
    marks = [
        (
            True,
            not label.isdisjoint(job.limiter_candidates[:1]),
            not label.isdisjoint(job.limiter_candidates),
            job.limiter not in {*label, "unknown"},
        )
        for label, job in labelled(folder)
    ]
    return [sum(column) for column in zip(*marks, strict=True)]


def hours_with_power_down(samples: pl.DataFrame) -> float:
    """Give the GPU-hours under half the working power, from when a GPU first draws more until its last kernels end."""
    is_up = pl.col("power_w") > pl.col("power_w").quantile(0.99) / 2
    is_inside = pl.col("time").is_between(
        pl.col("time").filter(is_up).min(), pl.col("time").filter(pl.col("gpu_util") > 0.5).max()
    )
    return samples.filter(is_inside, ~is_up)["span_s"].sum() / 3600


def _summary(real: Path) -> Iterator[tuple[str, str]]:
    runs, *counts = labelled_scores(real / "labelled")
    labels = ("the likeliest candidate is right", "the label is among the candidates", "limiter is stated and wrong")
    yield from ((f"labelled: {label}", f"{count} of {runs}") for label, count in zip(labels, counts, strict=True))
    for name in CHECKPOINTED:
        job = gt.classify(real / name, gpus=8)
        at_stake, down = job.recoverable_gpu_hours, hours_with_power_down(job.samples)
        yield (
            f"{job.job_id}: GPU-hours at stake; with power down",
            f"{at_stake:.3f}; {down:.3f} ({at_stake / down - 1:+.0%})",
        )
    for name, logged_s in STEPS.items():
        job = gt.classify(real / name)
        yield f"{job.job_id}: seconds of a step; by its log", f"{job.period_s:.2f}; {logged_s}"
    yield from runpy.run_path(str(Path(__file__).with_name("power_cap.py")))["summary_rows"](real)


def _verdicts(real: Path) -> Iterator[str]:
    yield from (f"=== labelled {' or '.join(sorted(label))}\n{job}\n" for label, job in labelled(real / "labelled"))
    yield from (f"=== {name}\n{gt.classify(real / name, gpus=8)}\n" for name in CHECKPOINTED)
    for path in (path for folder in _FOLDERS for path in sorted((real / folder).iterdir())):
        with suppress(gt.TelemetryError):  # some need a reading option, or are not telemetry
            yield f"=== {path.relative_to(real)}\n{gt.classify(path)}\n"


def _tally(values: pl.Series) -> str:
    return ", ".join(f"{name} {count}" for name, count in Counter(values.drop_nulls()).most_common()) or "none"


def main(real: Path) -> None:
    for label, result in _summary(real):
        print(f"{label:<72}{result}")

    print("The limiter at the full rate; then those of 20 resamplings at each interval, and any new advice")
    for name, expected in LIMITERS.items():
        table = stories(real / name)
        print(f"  {Path(name).name}: {table['limiter'][0]} (expected: {expected}); advice: {_tally(table['new'][0])}")
        for (seconds,), rows in table.drop_nulls("seconds").sort("seconds").group_by("seconds", maintain_order=True):
            print(f"    {seconds:>2} s: {_tally(rows['limiter'])}; new advice: {_tally(rows['new'].explode())}")

    print("Programs of known class")
    for path in sorted((real / "known").iterdir()):
        job = gt.classify(path)
        print(f"  {path.stem}: {job.limiter} (class: {job.bound}). {job.limiter_reason}")

    quiet = runs_with_little_dram(real / "runs-a100")
    said = [job["job_id"] for job in quiet.to_dicts() if "memory-bound" in as_text(job)]
    print(f"A100 runs with DRAM under 20% while they work: {len(quiet)}; said to be memory-bound: {len(said)}", *said)

    with TemporaryDirectory() as folder:
        jobs = servers(real, Path(folder) / "store")
    print(
        f"Alibaba's {jobs.height} servers: {_tally(jobs['limiter'])}\n  findings: {_tally(jobs['findings'].explode())}"
    )
    print(f"  told to check their build or end their job: {misadvised(jobs)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("real", type=Path, help="the folder of recordings")
    parser.add_argument("--verdicts", action="store_true", help="print every trace's verdict instead")
    options = parser.parse_args()
    warnings.simplefilter("ignore", gt.TelemetryWarning)
    print(*_verdicts(options.real), sep="\n") if options.verdicts else main(options.real)
