"""Measure the accuracy of the training tools on other people's measurements, each beside a naive baseline.

python benchmarks/training.py [FOLDER]    # by default ../shared/real
"""

import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import polars as pl
import training_data as data

import gputelemetry as gt
from gputelemetry import training
from gputelemetry.report.terminal import print_table
from gputelemetry.training.sweep import try_counts

_RTX_3090_MIB = 24_576


class Figure(NamedTuple):
    name: str
    ours: float
    naive: float | None = None
    target: str = ""
    unit: str = "%"

    def cells(self) -> tuple[str, str, str, str]:
        def shown(value: float | None) -> str:
            return "" if value is None else f"{value:.1%}" if self.unit == "%" else f"{value:,.4g} {self.unit}"

        return self.name, shown(self.ours), shown(self.naive), self.target


def errors(predicted, measured) -> np.ndarray:
    return np.abs(np.asarray(predicted) / np.asarray(measured) - 1)


def jetson_energy(real: Path) -> Iterator[Figure]:
    """Jetson energy. Naive: the first reading of power, for the whole time."""
    path = real / "tegrastats/xavier_nx_burn.log"
    energy_j = gt.classify(path).energy_j
    samples = gt.read(path)
    naive_j = samples["power_w"][0] * (samples["time"].max() - samples["time"].min()).total_seconds()
    yield Figure("xavier_nx_burn.log", energy_j, naive_j, "1,353 J within 1%", "J")


def _held_out(workload: pl.DataFrame, is_profiled: pl.Expr) -> pl.DataFrame:
    profile, others = workload.filter(is_profiled), workload.filter(~is_profiled)
    settings = workload.drop("time_s", "power_w").columns
    predicted = training.fit_power(profile).predict(others.select(settings))
    highest, energy_j = profile.sort(settings).row(-1, named=True), others["time_s"] * others["power_w"]
    return pl.DataFrame(
        {
            "time": errors(predicted["time_s"], others["time_s"]),
            "naive time": errors(highest["time_s"], others["time_s"]),
            "energy": errors(predicted["energy_j"], energy_j),
            "naive energy": errors(highest["time_s"] * highest["power_w"], energy_j),
        }
    )


def power_settings(real: Path) -> Iterator[Figure]:
    """Power settings: mean error at those not profiled. Naive: as at the highest."""
    is_profiled = pl.int_range(pl.len()).is_in([0, 2]) | (pl.col("power_limit") == pl.max("power_limit"))
    curves = {gpu: data.power_curves(real, gpu) for gpu in data.GPUS}
    results = {gpu: pl.concat(_held_out(curve, is_profiled) for curve in curves[gpu]) for gpu in data.GPUS}
    results["pooled"] = pl.concat(results.values())
    is_corner = pl.all_horizontal(pl.col(name).is_in([500, 1000]) for name in ("coreF", "memF"))
    results["gtx980 clocks"] = pl.concat(_held_out(grid, is_corner) for grid in data.clock_grids(real))
    for name, rows in results.items():
        for measure in ("time", "energy"):
            target = "" if name in data.GPUS else "at most 5%"
            label = f"{name}, {measure} ({rows.height} points)"
            yield Figure(label, rows[measure].mean(), rows[f"naive {measure}"].mean(), target)

    excess = []
    for curve in (curve for gpu in data.GPUS for curve in curves[gpu]):
        best = training.fit_power(curve.filter(is_profiled)).best(among=curve["power_limit"])
        energy_j = curve["time_s"] * curve["power_w"]
        chosen_j = energy_j.filter(curve["power_limit"] == best["power_limit"])[0]
        excess.append(errors([chosen_j, energy_j[-1]], energy_j.min()))
    yield Figure(f"energy of the chosen limit above the true least ({len(excess)} workloads)", *np.mean(excess, axis=0))


def workers(real: Path) -> Iterator[Figure]:
    """Workers. Naive: the most that were tried."""
    chosen, replayed, shares = Counter(), Counter(), []
    for sweep in data.loader_sweeps(real):
        rates = dict(sweep.select("workers", "images_per_second").rows())
        choice = training.choose_workers(sweep, throughput="images_per_second").workers
        chosen[choice] += 1
        cores = sweep["logical_cpus"][0]
        replayed[try_counts(lambda count, rates=rates: (rates[count], None), sorted(rates), cores, 0.05).workers] += 1
        shares.append(np.array([rates[choice], rates[max(rates)]]) / max(rates.values()))
    for count, target in ((4, "21"), (8, "34")):
        yield Figure(f"choice is {count} workers", chosen[count], len(shares) * (count == 8), target, "sweeps")
        yield Figure("  with the live sweep's rule for stopping", replayed[count], None, target, "sweeps")
    yield Figure("throughput of the choice against the best, in the worst sweep", *np.min(shares, axis=0))

    reached = []
    for curve in data.core_curves(real):
        cores, rates = curve["cpu_cores"].to_numpy(), curve["relative_throughput"].to_numpy()
        if rates[0] < 0.95 * rates.max():
            log = {"wait_s": [1 / rates[0]] * 10, "compute_s": 1 / rates.max()}
            fewest = training.advise_workers(log, workers=0, cores=int(cores[-1])).fewest_workers
            reached.append(rates[np.searchsorted(cores, [fewest, 4])] >= 0.95 * rates.max())
    name = f"advised count reaches 95% of the peak, of {len(reached)} curves over cores (naive: 4)"
    yield Figure(name, *np.sum(reached, axis=0), unit="curves")


def _by_formula(runs: pl.DataFrame, method: str) -> pl.DataFrame:
    sizes = runs.select("parameters", "activations", "batch_size").to_dicts()
    return pl.DataFrame([training.estimate_memory(**run, method=method).to_dict() for run in sizes])


def _accuracy(name: str, ours: pl.DataFrame, peaks: pl.Series, naive: pl.Series, target: str = "") -> Iterator[Figure]:
    """Score estimates of peaks against the naive ones. A run that gets no estimate counts as a miss."""
    error = np.nan_to_num(errors(ours["peak_mib"], peaks), nan=np.inf)
    yield Figure(f"{name}: median error", np.median(error), np.median(errors(naive, peaks)), target)
    covered = (ours["request_mib"] >= peaks).fill_null(False).mean()
    yield Figure("  covered with the margin (naive: 2,048 MiB)", covered, (peaks <= naive + 2048).mean())


def memory_before_a_run(real: Path) -> Iterator[Figure]:
    """Memory before any run. Naive: weights and activations alone."""
    for family in ("mlp", "cnn"):
        runs, left_out = data.networks(real, family)
        yield Figure(f"{family}: left out, as they crashed or never trained", left_out, unit="runs")
        yield Figure("  and as their sizes were not recorded", (runs["parameters"] == 0).sum(), unit="runs")
        runs = runs.filter(pl.col("parameters") > 0)
        runs = runs.with_columns(
            naive=4 * (pl.col("parameters") + pl.col("batch_size") * pl.col("activations")) / 2**20
        )
        for method in ("default", "horus"):
            name = f"{family}, {method} formula ({runs.height} runs)"
            yield from _accuracy(name, _by_formula(runs, method), runs["peak_mib"], runs["naive"])
        if find_spec("torch"):
            runs = runs.filter(pl.Series(map(data.is_chain, runs.iter_rows(named=True)))).gather_every(10)
            name = f"{family}, module (every tenth plain chain of layers: {runs.height})"
            yield from _accuracy(name, _by_module(runs), runs["peak_mib"], runs["naive"])
        else:
            print("PyTorch is not installed, so estimates from modules are left out.", file=sys.stderr)


def _by_module(runs: pl.DataFrame) -> pl.DataFrame:
    import torch

    estimates = []
    for run in runs.iter_rows(named=True):
        with torch.device("meta"):
            module, shape = data.rebuilt(run)
        estimates.append(training.estimate_module_memory(module, shape).to_dict())
    estimates = pl.DataFrame(estimates)
    assert errors(estimates["parameters"], runs["parameters"]).max() < 0.01, "a network was rebuilt wrongly"
    return estimates


def fitted_memory(real: Path) -> Iterator[Figure]:
    """Memory and utilization fitted to runs, by three-fold cross-validation. Naive: the median of the other folds."""
    for family in ("mlp", "cnn"):
        runs = data.networks(real, family)[0].drop("name", "layers")
        runs = runs.with_columns(fold=np.random.default_rng(0).permutation(runs.height) % 3).sort("fold")
        splits = [(runs.filter(pl.col("fold") != fold), runs.filter(fold=fold)) for fold in range(3)]
        features = ("batch_size", "parameters", "activations")
        ours = pl.concat(training.fit_memory(train).predict(test.select(features)) for train, test in splits)
        naive = pl.concat(train.median()[[0] * test.height] for train, test in splits)
        peaks, name = runs["peak_mib"], f"{family} ({runs.height} runs)"
        yield from _accuracy(name, ours, peaks, naive["peak_mib"], "at most 10%" if family == "cnn" else "")
        yield Figure("  median margin, as a share of the estimate", (ours["margin_mib"] / ours["peak_mib"]).median())
        for size in (1000, 1024):
            hits = [(guess["peak_mib"] // size == peaks // size).fill_null(False).mean() for guess in (ours, naive)]
            yield Figure(f"  in the right bin of {size:,} MiB", *hits, "at least 97%" if family == "mlp" else "")
        for counter in ("gpu_util", "sm_active", "sm_occupancy"):
            misses = [(guess[counter] - runs[counter]).abs() for guess in (ours, naive)]
            name = f"  {counter}: mean absolute error ({misses[0].count()} of {runs[counter].count()} estimated)"
            yield Figure(name, *(100 * miss.mean() for miss in misses), unit="points")


def next_batch(real: Path) -> Iterator[Figure]:
    """Larger batches of one timm model. Naive: in proportion to the batch."""
    models, left_out = data.timm_models(real)
    yield Figure("left out, from the first that filled the GPU", left_out, unit="runs")
    cases = {
        "next batch size, from all smaller": [(runs[:n], runs[n]) for runs in models for n in range(2, runs.height)],
        "4 times the largest, from two": [(runs[:2], runs[3]) for runs in models if runs.height > 3],
        "8 times the largest, from two": [(runs[:2], runs[4]) for runs in models if runs.height > 4],
    }
    for name, splits in cases.items():
        ours = pl.concat(training.fit_memory(train).predict(test["batch_size"]) for train, test in splits)
        last, test = pl.concat(train[-1] for train, _ in splits), pl.concat(test for _, test in splits)
        naive = last["peak_mib"] * test["batch_size"] / last["batch_size"]
        target = "at most 3%" if name.startswith("next") else ""
        yield from _accuracy(f"{name} ({len(splits)} cases)", ours, test["peak_mib"], naive, target)
        tails = (np.quantile(errors(guess, test["peak_mib"]), 0.9) for guess in (ours["peak_mib"], naive))
        yield Figure("  90th percentile of the error", *tails)


def largest_batch(real: Path) -> Iterator[Figure]:
    """The largest batch for 16 GiB, from batches 8 and 16 of a timm model. Naive: in proportion to the batch."""
    capacity_mib, outcomes, refused = 16_384, [], 0
    for runs in data.timm_models(real, with_full=True)[0]:
        if runs["peak_mib"][:2].max() > capacity_mib:
            continue
        try:
            ours = training.fit_memory(runs[:2]).largest_batch(capacity_mib)
        except gt.TelemetryError:
            refused += 1
            continue
        naive = capacity_mib / runs["peak_mib"][1] * runs["batch_size"][1]
        overflows = min(runs.filter(pl.col("peak_mib") > capacity_mib)["batch_size"], default=np.inf)
        outcomes.append((ours < overflows, naive < overflows))
    yield Figure(f"no measured batch up to the answer overflows ({len(outcomes)} models)", *np.mean(outcomes, axis=0))
    yield Figure("refused, as the peak did not grow or no batch fits", refused, unit="models")


def _screened(solo: pl.DataFrame, pairs: pl.DataFrame, **options: float) -> pl.DataFrame:
    # Each job comes twice, so that it can also be paired with itself.
    sides = pl.concat(solo.with_columns(job_id=side + pl.col("job_id")) for side in "ab")
    verdicts = training.collocate(sides, gpu=_RTX_3090_MIB, **options).pairs
    pairs = pairs.with_columns(job_a="a" + pl.col("a"), job_b="b" + pl.col("b"))
    joined = pairs.join(verdicts, on=["job_a", "job_b"], maintain_order="left")
    assert joined.height == pairs.height, "a pair has no solo figures"
    return joined


def _precision_and_recall(passes: pl.Series, good: pl.Series) -> tuple[float, float]:
    return (passes & good).sum() / passes.sum(), (passes & good).sum() / good.sum()


def collocation(real: Path) -> Iterator[Figure]:
    """Collocation: both jobs keep 0.8 of their speed. Naive: any pair whose memory fits."""
    solo, pairs = data.collocations(real)
    ours, good = _screened(solo, pairs), pairs["good"]
    passes = {limit: _screened(solo, pairs, max_activity=limit)["passes"] for limit in np.arange(5, 21) / 10}

    # The default limit is fitted to nothing. This asks whether one chosen on other networks would carry over.
    held_out = pl.Series([False] * pairs.height)
    for (first, second), _ in pairs.group_by("model1", "model2"):
        test = (pairs["model1"] == first) & (pairs["model2"] == second)
        train = ~(pairs["model1"].is_in([first, second]) | pairs["model2"].is_in([first, second]))
        safe = (at for at in passes if _precision_and_recall(passes[at].filter(train), good.filter(train))[0] >= 0.98)
        held_out |= test & passes[max(safe)]

    naive = _precision_and_recall(passes[2], good)
    for name, verdicts in (
        (f"default limit ({pairs.height} pairs)", ours["passes"]),
        ("cross-validated limit", held_out),
    ):
        precision, recall = _precision_and_recall(verdicts, good)
        yield Figure(f"{name}: precision", precision, naive[0], "at least 97%")
        yield Figure("  recall", recall, naive[1], "at least 65%")
    covered = ((ours["hbm_peak_mib"] + margin >= ours["gmem"]).mean() for margin in (2048, 0))
    yield Figure("shared peak covered by the sum and the margin (naive: no margin)", *covered)


def speed(_: Path) -> Iterator[Figure]:
    """Speed, on simulated input. Naive: the loop without a recorder."""

    def seconds(work) -> float:
        began = perf_counter()
        work()
        return perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        log, steps = Path(folder) / "steps.csv", range(1_000_000)
        loops = (seconds(lambda loader=loader: sum(loader)) for loader in (training.record(steps, log), steps))
        yield Figure("recording a step, with its log", *loops, unit="µs")
        yield Figure("epochs of that log of a million steps", seconds(lambda: training.epochs(log)), unit="s")
    random = np.random.default_rng(0).random((3, 70_000))
    jobs = pl.DataFrame({"activity_mean": random[0], "hbm_peak_mib": 38_000 * random[1], "gpu_hours": 24 * random[2]})
    yield Figure("collocating 70,000 jobs", seconds(lambda: training.collocate(jobs, gpu=40_960)), unit="s")


SECTIONS = (
    jetson_energy,
    power_settings,
    workers,
    memory_before_a_run,
    fitted_memory,
    next_batch,
    largest_batch,
    collocation,
    speed,
)


def main(real: Path) -> int:
    if not (real / "training").is_dir():
        sys.exit(
            f"{real} has no folder training. The pages docs/reference/training-*.md say where its data comes from."
        )
    warnings.simplefilter("ignore", gt.TelemetryWarning)
    failures = 0
    for section in SECTIONS:
        print(f"\n{section.__doc__}", flush=True)
        try:
            rows = [figure.cells() for figure in section(real)]
            print_table(pl.DataFrame(rows, schema=["figure", "ours", "naive", "target"], orient="row"))
        except gt.TelemetryError as error:
            failures += 1
            print(f"error: {error}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[2] / "shared/real"))
