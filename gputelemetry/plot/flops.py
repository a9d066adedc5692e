"""Estimate FLOP/s and FLOP/byte from the activity of the pipes and DRAM, and from a GPU model's peaks.

The counters tell how often a pipe was busy, not how much it did, so a busy pipe is taken to run at its peak.
"""

from typing import NamedTuple

import polars as pl

from gputelemetry.core.errors import TelemetryError, quoted
from gputelemetry.core.hardware import MODELS, model_name, possible_models
from gputelemetry.core.schema import PIPES
from gputelemetry.core.settings import Settings
from gputelemetry.core.tally import counted

_TENSOR_PRECISIONS = ("fp16", "tf32", "fp64")
_GPU = ("gpu_model", "hbm_capacity_mib")
_OR_RELATIVE = "Without absolute=True, the roofline holds for any GPU."
# A MIG slice may carry its card's name, but has at most half of its memory and peaks.
_MOST_OF_A_SLICE = 0.6


class Estimate(NamedTuple):
    """Estimated `points` of a roofline: `intensity` in FLOP/byte, `rate` in TFLOP/s, and the `pipe` that gives most."""

    points: pl.DataFrame
    model: str
    roofs: dict[str, float]  # the peak TFLOP/s of each pipe that matters
    assumptions: list[str]
    warnings: list[str]


def estimate(rows: pl.DataFrame, noun: str, model: str | None, tensor: str | None) -> Estimate:
    """Estimate FLOP/s and FLOP/byte of samples or jobs, from their pipes, `dram_active`, model and HBM capacity."""
    model, own = _on_one_model(rows, noun, model)
    others = rows.height - own.height
    notes = [f"left out {counted(others, noun)} of other GPUs than the {model}."] if others else []
    peaks = _peaks(model, tensor or "fp16")
    rates = {pipe: pl.col(pipe).cast(pl.Float64) * peak for pipe, peak in peaks.items() if peak}
    rate, largest = pl.sum_horizontal(rates.values()), pl.max_horizontal(rates.values())
    points = own.filter(rate > 0).select(
        pipe=pl.coalesce(pl.when(part == largest).then(pl.lit(pipe)) for pipe, part in rates.items()),
        intensity=1000 * rate / (pl.col("dram_active") * MODELS[model].hbm_gb_s),
        rate=rate,
    )

    means = own.select(pl.col(PIPES).mean().fill_null(0)).row(0, named=True)
    used = {pipe for pipe, mean in means.items() if mean > Settings.pipe_used_above} | set(points["pipe"].unique())
    assumptions = [f"tensor work taken as {(tensor or 'fp16').upper()}"] * ("tensor_active" in used)
    if uncounted := [pipe for pipe in PIPES if not own[pipe].count() or (pipe in used and not peaks[pipe])]:
        assumptions.append(f"{', '.join(pipe.removesuffix('_active').upper() for pipe in uncounted)} not counted")
    tflop_s = MODELS[model].tflop_s
    if tensor is None and tflop_s.tensor_fp64 and used >= {"fp64_active", "tensor_active"}:
        notes.append(
            "tensor activity is taken as FP16 work, but FP64 is in use too. FP64 on tensor cores is"
            f" {tflop_s.tensor_fp16 / tflop_s.tensor_fp64:.0f} times slower; give tensor='fp64' or tensor='fp16'."
        )
    roofs = {pipe: peak for pipe, peak in peaks.items() if peak and pipe in used}
    return Estimate(points, model, roofs, assumptions, notes)


def _peaks(model: str, tensor: str) -> dict[str, float | None]:
    peaks = MODELS[model].tflop_s._asdict()
    if tensor not in (offered := [name for name in _TENSOR_PRECISIONS if peaks[f"tensor_{name}"]]):
        cure = f"Give tensor= as {' or '.join(map(repr, offered))}."
        raise TelemetryError(f"the tensor cores of the {model} have no known peak for {quoted(tensor)}.", cure)
    peaks["tensor"] = peaks[f"tensor_{tensor}"]
    return {pipe: peaks[pipe.removesuffix("_active")] for pipe in PIPES}


def _on_one_model(rows: pl.DataFrame, noun: str, model: str | None) -> tuple[str, pl.DataFrame]:
    """Find the model that the data or the user names, and the rows that can be of it."""
    gpus = rows.select(_GPU).unique().sort(_GPU)
    candidates = [
        [name for name in possible_models(gpu, mib) if not mib or mib > _MOST_OF_A_SLICE * MODELS[name].hbm_mib]
        for gpu, mib in gpus.rows()
    ]
    possible = [name for name in MODELS if any(name in names for names in candidates)]
    choices = f"Give the one that you mean as model=: {', '.join(map(repr, possible))}. " if possible else ""
    found = ", ".join(dict.fromkeys(_described(*gpu) for gpu in gpus.rows()))
    if model is None:
        names = {model_name(name) for name in gpus["gpu_model"]}
        if len(names) > 1 or not possible or names != set(possible):
            raise TelemetryError(
                f"the {noun}s are not of one GPU model with known peaks: {found}.", choices + _OR_RELATIVE
            )
        model = possible[0]
    if (name := model_name(str(model))) not in MODELS:
        raise TelemetryError(f"the peaks of the GPU {quoted(model)} are not known.", choices + _OR_RELATIVE)
    if name not in possible:
        raise TelemetryError(f"the {noun}s cannot be of the {name}: {found}.", choices + _OR_RELATIVE)
    fitting = gpus.filter(pl.Series([name in names for names in candidates]))
    return name, rows.join(fitting, on=_GPU, how="semi", nulls_equal=True)


def _described(gpu_model: str | None, capacity_mib: float | None) -> str:
    name = quoted(gpu_model) if gpu_model else "an unnamed GPU"
    return f"{name} with {capacity_mib / 1024:.0f} GiB" if capacity_mib else name
