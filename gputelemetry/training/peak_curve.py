"""Fit the curve of `fit_memory`: peak = c₀ + c₁·P + (c₂·B·A + c₃) × a power of each setting.

P is a model's parameters, A its activations for one sample, and B the batch size.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from gputelemetry.core.arrays import Bools, Floats
from gputelemetry.core.counters import MIB

NOISE = 0.05  # the share by which a peak may miss the curve for no reason
_FOLDS = 10
_HIGHEST_POWER = 4


class Design(NamedTuple):
    """A design has a row for each run: the terms that no setting changes, B·A, and the logarithm of each setting."""

    fixed: Floats
    batch: Floats
    logarithms: Floats

    @classmethod
    def of(cls, runs: pl.DataFrame, varied: Sequence[str]) -> Self:
        """Make the design of some runs. `varied` names the sizes and settings that differ among the fitted runs."""
        batch = runs["batch_size"] * (runs["activations"] * 4 / MIB if "activations" in runs.columns else 1.0)
        weights = [runs["parameters"].to_numpy() * 4 / MIB] if "parameters" in varied else []
        settings = [runs[name].to_numpy() for name in varied if name not in ("parameters", "activations")]
        logarithms = np.log(settings).reshape(len(settings), runs.height).T
        return cls(np.column_stack([np.ones(runs.height), *weights]), batch.to_numpy(), logarithms)

    def rows(self, chosen: Bools) -> "Design":
        return Design(*(part[chosen] for part in self))

    def count_spare(self) -> int:
        """Count how many more distinct runs there are than the curve has unknowns, without c₃."""
        columns = np.column_stack(self)
        return len(np.unique(columns, axis=0)) - int(columns.shape[1])

    def is_determined(self) -> bool:
        if not len(self.batch) or not _has_full_rank(np.column_stack([self.fixed, self.batch])):
            return False
        # A setting that moves with the batch, as at a fixed count of tokens, cannot be told from it.
        return not self.logarithms.size or (self.count_spare() >= 0 and _has_full_rank(self.in_logarithms()))

    def in_logarithms(self) -> Floats:
        return np.column_stack([self.fixed[:, 0], np.log(self.batch), self.logarithms])


def _has_full_rank(terms: Floats) -> bool:
    scaled = terms / np.abs(terms).max(axis=0).clip(1e-300)
    return bool(np.linalg.matrix_rank(scaled) == terms.shape[1])


class Curve:
    """A curve is fitted on the relative error, so that large runs do not drown small ones. No term can be negative."""

    def __init__(self, design: Design, peaks: Floats) -> None:
        self._has_c3 = False
        self._fit(design, peaks)
        # c₃ is for a setting such as a model's depth, which adds weights too. Fitted to noise, it spoils extrapolation.
        if design.logarithms.size and design.count_spare() > 0 and not self.fits_well():
            self._has_c3 = True
            self._fit(design, peaks)

    def fits_well(self) -> bool:
        return bool(np.abs(self.misfits).max() <= NOISE)

    def _fit(self, design: Design, peaks: Floats) -> None:
        from scipy.optimize import least_squares, nnls

        def solve(powers: Floats) -> Floats:
            self._powers = powers
            terms = self._terms(design)
            scale = terms.max(axis=0)
            self._coefficients: Floats = nnls(terms / scale / peaks[:, None], np.ones(len(peaks)))[0] / scale
            misfits: Floats = terms @ self._coefficients / peaks - 1
            return misfits

        powers = np.empty(0)
        if design.logarithms.size:
            directions = np.sign(np.linalg.lstsq(design.in_logarithms(), np.log(peaks), rcond=None)[0][2:])
            powers = least_squares(solve, directions, bounds=(-_HIGHEST_POWER, _HIGHEST_POWER)).x
        self.misfits: Floats = solve(powers)

    def peak(self, design: Design) -> Floats:
        return self._terms(design) @ self._coefficients

    def fixed_part(self, design: Design) -> Floats:
        return design.fixed @ self._coefficients[: design.fixed.shape[1]]

    def load(self, design: Design) -> Floats:
        """Give the term that c₂ multiplies: B·A, times the settings' powers."""
        return self._terms(design)[:, -1]

    def batch_part(self, design: Design) -> Floats:
        return self.load(design) * self._coefficients[-1:]

    def _terms(self, design: Design) -> Floats:
        scale = np.exp(design.logarithms @ self._powers)
        return np.column_stack([design.fixed, *[scale] * self._has_c3, design.batch * scale])


def held_out_ratios(design: Design, peaks: Floats) -> Floats:
    """Give measured over predicted peak in cross-validation, for each run that the others suffice to predict."""
    folds = np.random.default_rng(0).permutation(len(peaks)) % _FOLDS
    ratios = [
        peaks[test] / Curve(design.rows(~test), peaks[~test]).peak(design.rows(test))
        for test in (folds == fold for fold in np.unique(folds))
        if design.rows(~test).is_determined()
    ]
    return np.concatenate([np.empty(0), *ratios])
