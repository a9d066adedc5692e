"""Peak memory and utilization, fitted to the user's own runs."""

import math
from bisect import bisect_right
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Bools, Floats
from gputelemetry.core.counters import MIB
from gputelemetry.core.errors import TelemetryError, quoted, warn
from gputelemetry.core.hardware import find_model
from gputelemetry.core.tally import counted
from gputelemetry.training import checks
from gputelemetry.training.memory import RESERVE_MIB
from gputelemetry.training.tables import Table
from gputelemetry.training.utilization import LEAST_RUNS, Neighbours

_SIZES = ("parameters", "activations")
_UTILIZATIONS = ("gpu_util", "sm_active", "sm_occupancy", "dram_active")
_FOLDS = 10
_FALLBACK_SHARE = 0.1  # with RESERVE_MIB, the least margin where the runs cannot vouch for a smaller one
_FURTHEST = 8  # times the largest batch that was run


def fit_memory(runs: Any, *, coverage: float = 0.95) -> "MemoryModel":
    """Fit peak = c0 + c1 × parameters + c2 × batch size × activations, to runs on one kind of GPU.

    Args:
        runs: A table with `batch_size` and `peak_mib`; for several models, also `parameters` and `activations`
            per sample. Runs whose `oom` is true are set aside. Any of `gpu_util`, `sm_active`, `sm_occupancy`
            and `dram_active` are fitted too. The job table's names for these columns also serve.
        coverage: The share of new runs that the margin should cover.

    >>> round(fit_memory({"batch_size": [8, 32], "peak_mib": [2000, 5000]}).predict(16)["peak_mib"][0])
    3000
    """
    coverage = checks.number("coverage", coverage, least=0.5, most=0.9999)
    table = Table(runs, "the table of runs", ["batch_size"], also=("peak_mib", "hbm_peak_mib", *_SIZES))
    peak = "hbm_peak_mib" if "hbm_peak_mib" in table and "peak_mib" not in table else "peak_mib"
    sizes = _SIZES if any(name in table for name in _SIZES) else ()
    table.require(peak, *sizes)
    rows = pl.DataFrame(
        [
            table.numbers("batch_size", positive=True, whole=True),
            *(_recorded(table, name) for name in sizes),
            _recorded(table, peak).alias("peak_mib"),
            *(table.fractions(name if name in table else f"{name}_mean").alias(name) for name in _UTILIZATIONS),
            table.flags("oom"),
        ]
    )
    crashed, finished = rows.filter("oom"), rows.filter(~pl.col("oom"))
    if crashed.height:
        warn(f"{counted(crashed.height, 'run')} set aside: out of memory, so the true peak is not known")
    known = finished.drop_nulls(["peak_mib", *sizes])
    if unmeasured := finished.height - known.height:
        warn(f"{counted(unmeasured, 'run')} set aside: {' or '.join([peak, *sizes])} is empty or zero")
    # Repeats become one run, or cross-validation would test a run on its twin.
    features = ["batch_size", *sizes]
    distinct = known.group_by(features).agg(pl.max("peak_mib"), pl.mean(*_UTILIZATIONS))
    if distinct.height < 2 or not _is_determined(_terms(distinct, _varies(distinct, "parameters"))):
        cause = f"{counted(distinct.height, 'distinct run')} cannot tell the fixed memory from that which grows."
        raise table.error(cause, "Give at least two batch sizes of one model, and three runs if the models differ.")
    return MemoryModel(distinct.sort(features), features, coverage, crashed.select(features))


def _recorded(table: Table, name: str) -> pl.Series:
    """A script that failed to measure a size often writes zero."""
    values = table.numbers(name, optional=True)
    return values.set(values == 0, None)


def _varies(runs: pl.DataFrame, name: str) -> bool:
    return name in runs.columns and runs[name].n_unique() > 1


def _terms(runs: pl.DataFrame, with_parameters: bool) -> Floats:
    """The columns of the fit. The last grows with the batch."""
    batch = runs["batch_size"] * (runs["activations"] * 4 / MIB if "activations" in runs.columns else 1.0)
    weights = [runs["parameters"].to_numpy() * 4 / MIB] if with_parameters else []
    return np.column_stack([np.ones(runs.height), *weights, batch.to_numpy()])


def _is_determined(terms: Floats) -> bool:
    return len(terms) >= terms.shape[1] and bool(np.linalg.matrix_rank(terms / terms.max(axis=0)) == terms.shape[1])


def _solve(terms: Floats, peaks: Floats) -> Floats:
    """Least squares on the relative error, so that large runs do not drown small ones. No term can free memory."""
    from scipy.optimize import nnls

    scale = terms.max(axis=0)
    coefficients: Floats = nnls(terms / scale / peaks[:, None], np.ones(len(peaks)))[0] / scale
    return coefficients


def _held_out_ratios(terms: Floats, peaks: Floats) -> Floats:
    """Measured over predicted, for each run that the others suffice to predict."""
    folds = np.random.default_rng(0).permutation(len(peaks)) % _FOLDS
    ratios = [
        peaks[test] / (terms[test] @ _solve(terms[~test], peaks[~test]))
        for test in (folds == fold for fold in np.unique(folds))
        if _is_determined(terms[~test])
    ]
    return np.concatenate([np.empty(0), *ratios])


def capacity_of(gpu: Any) -> float:
    """MiB, from a number of them or from a model's name."""
    if not isinstance(gpu, str):
        return checks.number("the GPU's memory in MiB", gpu, least=256)
    if (model := find_model(gpu)) is None:
        cure = "Give its memory in MiB, or a whole name such as A100-SXM4-40GB."
        raise TelemetryError(f"the memory of the GPU {quoted(gpu)} is not known.", cure)
    return float(model.hbm_mib)


class MemoryModel:
    """What `fit_memory` returns.

    Attributes:
        runs: The distinct runs that were fitted.
        errors: Cross-validated on those runs, or None if they are too few. For `peak_mib` it is the median relative
            error, and for each utilization the mean absolute error.
    """

    def __init__(self, runs: pl.DataFrame, features: list[str], coverage: float, crashed: pl.DataFrame) -> None:
        self.runs = runs.drop(name for name in _UTILIZATIONS if not runs[name].count())
        self._features, self._crashed, self._with_parameters = features, crashed, _varies(runs, "parameters")
        terms, peaks = _terms(runs, self._with_parameters), runs["peak_mib"].to_numpy()
        self._coefficients = _solve(terms, peaks)
        ratios = np.sort(_held_out_ratios(terms, peaks))
        self.errors = {"peak_mib": float(np.median(np.abs(1 / ratios - 1))) if len(ratios) else None}

        # The conformal rank: a new run like these exceeds that ratio with a chance of at most 1 − coverage.
        rank = math.ceil((len(ratios) + 1) * coverage - 1e-9)
        self._is_calibrated = rank <= len(ratios)
        worst = np.concatenate([ratios, peaks / (terms @ self._coefficients)]).max()
        self._margin_share = max(float(ratios[rank - 1] if self._is_calibrated else worst) - 1, 0)

        self._utilizations: dict[str, Neighbours] = {}
        for name in (name for name in _UTILIZATIONS if name in self.runs.columns):
            known = runs.drop_nulls(name)
            if known.height < LEAST_RUNS:
                warn(f"{name} is not estimated: {counted(known.height, 'run')} had it, and it takes {LEAST_RUNS}.")
            else:
                self._utilizations[name] = Neighbours(known.select(features).to_numpy(), known[name].to_numpy())
            self.errors[name] = self._utilizations[name].error if name in self._utilizations else None

    def __repr__(self) -> str:
        errors = [
            f"{name} {error:.1%} (median)" if name == "peak_mib" else f"{name} {error:.3f} (mean)"
            for name, error in self.errors.items()
            if error is not None
        ]
        checked = f"Cross-validated error: {', '.join(errors)}." if errors else "They are too few to measure its error."
        return f"Fitted to {counted(self.runs.height, 'run')}. {checked}"

    def predict(self, runs: Any) -> pl.DataFrame:
        """Give `peak_mib`, `margin_mib`, their sum `request_mib`, `extrapolated`, and each fitted utilization.

        Outside the range of the runs, the margin is wider and utilization is null. Far outside, all is null.

        Args:
            runs: A table with the fit's `batch_size`, `parameters` and `activations`; for one model, just batch sizes.
        """
        is_list = isinstance(runs, list | tuple | range) and all(isinstance(size, Real) for size in runs)
        if is_list or isinstance(runs, Real) or getattr(runs, "ndim", 0) == 1:
            runs = {"batch_size": np.ravel(runs)}
        predicted = self._evaluate(self._checked(runs))
        if unknown := predicted["peak_mib"].null_count():
            warn(f"no estimate for {counted(unknown, 'run')} unlike those fitted ({self._ranges()}).")
        if beyond := int(predicted["extrapolated"].sum()) - unknown:
            warn(f"{counted(beyond, 'estimate')} extrapolated beyond the runs ({self._ranges()}); confirm with a run.")
        return predicted

    def largest_batch(self, gpu: float | str, *, parameters: int | None = None, activations: int | None = None) -> int:
        """The largest batch size whose peak and margin fit a GPU, given by its MiB or its name.

        For a fit to several models, say which by its `parameters` and `activations`.

        >>> model = fit_memory({"batch_size": [8, 32], "peak_mib": [2000, 5000]})
        >>> model.largest_batch(7000)
        28
        """
        capacity_mib, sizes = capacity_of(gpu), {"parameters": parameters, "activations": activations}
        one = self._checked({"batch_size": 1} | {name: size for name, size in sizes.items() if size is not None})
        if not self._grows():
            cause = "the peak does not grow with the batch in these runs, so they do not show where it ends."
            raise TelemetryError(cause, "Add larger batches, and turn off cuDNN's benchmark mode while you measure.")
        if self._evaluate(one)["peak_mib"].has_nulls():
            raise TelemetryError(f"that model is unlike those fitted ({self._ranges()}).", "Add runs of it.")
        smallest, largest = (int(size) for size in self._range("batch_size"))

        def request_mib(batch_size: int) -> float:
            # Below the smallest run the margin widens, but a smaller batch cannot need more than that run.
            tried = pl.concat(one.with_columns(batch_size=size) for size in (batch_size, max(batch_size, smallest)))
            return float(self._evaluate(tried)["request_mib"].to_numpy().min())

        furthest = _FURTHEST * largest
        batch_size = bisect_right(range(1, furthest + 1), capacity_mib, key=request_mib)
        if not batch_size:
            cause = f"no batch fits {capacity_mib:,.0f} MiB: one sample needs {request_mib(1):,.0f} with its margin."
            raise TelemetryError(cause, "Use a larger GPU or a smaller model.")
        crashes = self._crashed.filter(True, *(pl.col(name) == one[name][0] for name in self._features[1:]))
        if (crash := min(crashes["batch_size"], default=math.inf)) <= batch_size:
            warn(f"batch size {crash:,} ran out of memory. On that same GPU, stay below it whatever the fit says.")
        if batch_size == furthest:
            warn(f"the search stops at {_FURTHEST} times the largest batch that was run. Run it, and fit again.")
        elif self._evaluate(one.with_columns(batch_size=batch_size))["extrapolated"][0]:
            warn(f"batch size {batch_size:,} is extrapolated beyond the runs ({self._ranges()}); confirm with a run.")
        return batch_size

    def _checked(self, runs: Any) -> pl.DataFrame:
        needed = [name for name in self._features if name == "batch_size" or _varies(self.runs, name)]
        table = Table(runs, "the request", needed)
        if len(self._features) == 1 and any(name in table for name in _SIZES):
            warn("the runs had no parameters or activations, so the estimate is for their model whatever you ask.")
        batch_sizes = table.numbers("batch_size", positive=True, whole=True).to_frame()
        return batch_sizes.with_columns(
            **{name: _recorded(table, name) if name in table else self.runs[name][0] for name in self._features[1:]}
        )

    def _evaluate(self, runs: pl.DataFrame) -> pl.DataFrame:
        peak = _terms(runs, self._with_parameters) @ self._coefficients
        inside = self._is_within(runs, 1)
        margin = self._margin_share * peak
        fallback = np.maximum(margin, RESERVE_MIB + _FALLBACK_SHARE * peak)
        margin = np.where(inside & self._is_calibrated, margin, fallback)
        peak, margin = np.where(self._is_within(runs, _FURTHEST), [peak, margin], np.nan)
        features = runs.fill_null(1).to_numpy().astype(np.float64)  # a run with an unknown size is not inside
        return runs.with_columns(
            peak_mib=peak,
            margin_mib=margin,
            request_mib=peak + margin,
            extrapolated=~inside,
            **{name: np.where(inside, model.predict(features), np.nan) for name, model in self._utilizations.items()},
        ).fill_nan(None)

    def _is_within(self, runs: pl.DataFrame, stretch: int) -> Bools:
        """Whether each run is in the fitted range. A `stretch` opens it downwards, and widens it upwards."""
        within = np.ones(runs.height, bool)
        for name in self._features:
            (least, most), values = self._range(name), runs[name].to_numpy()
            # Runs of one size of model say nothing of another.
            if stretch > 1 and (least < most or name == "batch_size"):
                least, most = 0, most * stretch
            within &= (values >= least) & (values <= most)
        return within

    def _grows(self) -> bool:
        """Whether the batch accounts for more than noise would."""
        growth_mib = self._coefficients[-1] * np.ptp(_terms(self.runs, self._with_parameters)[:, -1])
        return bool(growth_mib > 0.005 * self._range("peak_mib")[0])

    def _range(self, name: str) -> tuple[float, float]:
        values = self.runs[name].to_numpy()
        return float(values.min()), float(values.max())

    def _ranges(self) -> str:
        return ", ".join("{} {:,.0f} to {:,.0f}".format(name, *self._range(name)) for name in self._features)
