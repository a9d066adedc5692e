"""Read other people's measurements in place, under the names that the training tools take."""

import ast
import re
from pathlib import Path

import polars as pl

GPUS = ("v100", "a40", "p100")
_FULL_MIB = 39_000  # on a 40 GB GPU, a higher peak is cut off by the capacity


def _read(real: Path, name: str) -> pl.DataFrame:
    return pl.read_csv(real / "training" / name, infer_schema_length=None)


def power_curves(real: Path, gpu: str) -> list[pl.DataFrame]:
    rows = _read(real, f"power_limit_{gpu}.csv").rename({"time_per_epoch": "time_s", "average_power": "power_w"})
    workload = ["dataset", "network", "batch_size", "optimizer"]
    return rows.sort("power_limit").partition_by(workload, include_key=False)


def clock_grids(real: Path) -> list[pl.DataFrame]:
    rows = _read(real, "clocks_gtx980.csv.gz")
    rows = rows.select("appName", "coreF", "memF", time_s=pl.col("time/ms") / 1000, power_w="power/W")
    return rows.partition_by("appName", include_key=False)


def loader_sweeps(real: Path) -> list[pl.DataFrame]:
    return _read(real, "loader_sweeps.csv").partition_by("machine", "decoder")


def core_curves(real: Path) -> list[pl.DataFrame]:
    return _read(real, "throughput_vs_cores.csv").sort("cpu_cores").partition_by("model")


def networks(real: Path, family: str) -> tuple[pl.DataFrame, int]:
    """Give a family's runs that trained, and the number of those that did not."""
    rows = _read(real, f"memory_{family}.csv.gz")
    peak = pl.col("Max GPU Memory (MiB)")
    trained = rows.filter(pl.col("Status") == "SUCCESSFUL", peak > 500) if family == "cnn" else rows
    counters = {
        "gpu_util": pl.col("Avg GPUTL") / 100,
        "sm_active": pl.col("Avg SMACT"),
        "sm_occupancy": pl.col("Avg SMOCC"),
    }
    runs = trained.select(
        name="Filename",
        layers="Activations-Params",
        batch_size="Batch Size",
        parameters="Total Parameters",
        activations="Total Activations",
        peak_mib=peak,
        **{name: pl.when(value >= 0).then(value) for name, value in counters.items()},  # -1 marks no reading
    )
    return runs, rows.height - runs.height


def is_chain(run: dict) -> bool:
    """Tell whether a network can be rebuilt from its list of layers, which does not show strides or branches."""
    if not (found := re.match(r"input_channels:(\d+).*input_size:(\d+)", run["name"])):
        return True
    width, side = map(int, found.groups())
    for kind, outputs, parameters in ast.literal_eval(run["layers"]):
        if kind == "conv2d" and parameters != (9 * width + 1) * (width := outputs // side**2):
            return False
    return True


def rebuilt(run: dict) -> tuple[object, tuple[int, ...]]:
    """Rebuild a run's network and the shape of its batch, from its list of (layer, outputs, parameters)."""
    from torch import nn

    def setting(name: str) -> int:
        return int(re.search(rf"{name}:(\d+)", run["name"])[1])

    is_cnn = run["name"].startswith("input_channels")
    side, width = (setting("input_size"), setting("input_channels")) if is_cnn else (1, setting("input"))
    shape = (run["batch_size"], width, side, side) if is_cnn else (run["batch_size"], width)
    activations = {name.lower(): getattr(nn, name) for name in (*nn.modules.activation.__all__, "Identity")}
    layers = []
    for kind, outputs, _ in ast.literal_eval(run["layers"]):
        match kind.lower():
            case "conv2d":
                layers.append(nn.Conv2d(width, width := outputs // side**2, 3, padding=1))
            case "linear":
                layers.append(nn.Linear(width, width := outputs))
            case "batchnorm2d" | "batch_normalization":
                layers.append((nn.BatchNorm2d if is_cnn else nn.BatchNorm1d)(width))
            case "adaptive_avg_pool2d":
                layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
            case "dropout":
                layers.append(nn.Dropout())
            case "softmax":
                layers.append(nn.Softmax(1))
            case name:
                layers.append(activations[name]())
    return nn.Sequential(*layers), shape


def timm_models(real: Path, *, with_full: bool = False) -> tuple[list[pl.DataFrame], int]:
    """Give each model's runs up to the first that filled the GPU, and the number of runs that this leaves out."""
    rows = _read(real, "memory_timm.csv.gz").select(
        model=pl.col("Filename").str.replace(r"_\d+\.out$", ""),
        batch_size="Batch Size",
        peak_mib="Max GPU Memory (MiB)",
    )
    kept = rows.sort("batch_size").filter((pl.col("peak_mib").cum_max().over("model") < _FULL_MIB) | with_full)
    return kept.partition_by("model", include_key=False), rows.height - kept.height


def collocations(real: Path) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Give the jobs' figures alone as rows of a job table, and the pairs that were run together."""

    def job(suffix: str) -> pl.Expr:
        return pl.concat_str([f"{name}{suffix}" for name in ("model", "batchsize", "amp")], separator="/")

    solo = _read(real, "collocation_solo.csv").select(
        job_id=job(""), activity_mean=pl.col("gpu_util") / 100, hbm_peak_mib="gmem"
    )
    pairs = _read(real, "collocation_pairs.csv").select(
        "model1", "model2", "gmem", a=job("1"), b=job("2"), good=pl.min_horizontal("speed1", "speed2") >= 0.8
    )
    return solo, pairs
