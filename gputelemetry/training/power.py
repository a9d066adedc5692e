"""Predict time, power and energy at settings between those that were profiled."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from gputelemetry.core.arguments import check_arguments
from gputelemetry.core.arrays import Bools, Floats
from gputelemetry.core.errors import TelemetryError, quoted, warn
from gputelemetry.core.tally import counted
from gputelemetry.core.text import percent
from gputelemetry.files.spelling import spelling
from gputelemetry.training import checks
from gputelemetry.training.other_columns import Setup, check_repeats, other_columns
from gputelemetry.training.tables import UserTable

MEASURES = ("time_s", "power_w", "energy_j")
# The other columns of `epochs` are no settings either, so that its rows can be a profile as they are.
_NOT_SETTINGS = (*MEASURES, "epoch", "start", "steps", "wait_s", "compute_s", "stall_share", "coverage", "unnamed_0")
_GOALS = {"energy": "energy_j", "time": "time_s"}
_MOST_SPREAD = 1.25  # between repeats of a setting
_MOST_SETTINGS = 6
_MOST_POINTS = 5000
_MOST_CANDIDATES = 50_000


def fit_power(profile: Any, *, settings: str | Sequence[str] | None = None) -> "PowerModel":
    """Model one workload from a few profiled settings. Repeats of a setting are averaged.

    Args:
        profile: A table with `time_s` for a fixed piece of work, the mean `power_w`, and a column for each setting.
        settings: Which columns are settings, such as a power limit, clocks or cores. By default, all other numbers.

    >>> model = fit_power({"limit_w": [100, 150, 300], "time_s": [30, 20, 10], "power_w": [100, 150, 300]})
    >>> round(model.predict({"limit_w": 200})["time_s"][0], 3)
    15.0
    """
    check_arguments(fit_power, locals())
    named = [settings] if isinstance(settings, str) else list(dict.fromkeys(settings or ()))
    table = UserTable(profile, "the profile", ("time_s", "power_w", *named))
    names = named or _find_settings(table)
    if not names or any(spelling(name) in MEASURES for name in names):
        cure = "Add a column of numbers for each, such as power_limit_w or gpu_clock_mhz."
        raise table.error("the profile has no settings beside its measurements.", cure)
    rows = pl.DataFrame([table.numbers(name, positive=True) for name in (*names, "time_s", "power_w")])
    points = rows.group_by(names).mean().sort(names)
    varied = [name for name in names if points[name].n_unique() > 1]
    _check_design(table, points, varied)

    others = other_columns(table, [*names, *_NOT_SETTINGS])
    if "steps" in table and table.text("steps").n_unique() > 1:
        warn("the rows differ in their steps, so time_s may not be that of one piece of work. Leave out short epochs.")
    runs, unused = rows.with_columns(**others), [] if named else list(others)
    cure = "Fit each workload alone; or name the settings with --settings, to average over the other columns."
    check_repeats(table, runs, names, unused, dict.fromkeys(("time_s", "power_w"), _MOST_SPREAD), cure)
    setup = Setup(runs, names, unused, [*_NOT_SETTINGS, *(others if named else ())])
    return PowerModel(points.with_columns(energy_j=pl.col("time_s") * pl.col("power_w")), varied, setup)


def _find_settings(table: UserTable) -> list[str]:
    return [name for name in table.columns if spelling(name) not in ("", *_NOT_SETTINGS) and table.holds_numbers(name)]


def _check_design(table: UserTable, points: pl.DataFrame, varied: list[str]) -> None:
    listed = ", ".join(map(quoted, varied))
    if len(varied) > _MOST_SETTINGS or points.height > _MOST_POINTS:
        cause = f"the profile has {counted(points.height, 'point')} that vary {listed}."
        cure = f"Give at most {_MOST_POINTS:,} points, and name at most {_MOST_SETTINGS} settings with --settings."
        raise table.error(cause, cure)
    # One point more than a plane needs, since time is not a plane in the settings.
    if points.height < (needed := max(len(varied), 1) + 2):
        cause = (
            f"the profile has {counted(points.height, 'distinct setting')}; a fit of {listed or 'one'} needs {needed}."
        )
        raise table.error(cause, "Profile more. If one of those columns is not a setting, name them with --settings.")
    values = points.select(varied).to_numpy()
    for coordinates in (values, 1 / values):
        if np.linalg.matrix_rank((coordinates - coordinates.mean(0)) / np.ptp(coordinates, axis=0), 1e-6) < len(varied):
            cause = f"{listed} move together in the profile, so their effects cannot be told apart."
            raise table.error(cause, "Change one without the others, or leave one out with --settings.")


def _interpolant(x: Floats, y: Floats) -> Callable[[Floats], Floats]:
    """Give a smooth function through the points. In one dimension it never overshoots them."""
    from scipy.interpolate import PchipInterpolator, RBFInterpolator

    if x.shape[1] == 1:
        order = x[:, 0].argsort()
        curve = PchipInterpolator(x[order, 0], y[order])
        return lambda at: curve(at[:, 0])
    extent = np.ptp(x, axis=0)  # or megahertz would outweigh cores
    surface = RBFInterpolator(x / extent, y, kernel="thin_plate_spline", degree=1)
    return lambda at: surface(at / extent)


class PowerModel:
    """A power model is the result of `fit_power`. It predicts other settings, and finds the best one.

    Attributes:
        settings: The names of the settings.
        profile: A row for each profiled setting, with `time_s`, `power_w` and `energy_j`.
    """

    def __init__(self, profile: pl.DataFrame, varied: list[str], setup: Setup) -> None:
        self._setup = setup
        self.profile, self.settings, self._varied = profile, tuple(profile.drop(MEASURES).columns), varied
        self._bounds = {column.name: (min(column), max(column)) for column in profile.drop(MEASURES)}
        self._ranges = ", ".join(f"{name} {least:g} to {most:g}" for name, (least, most) in self._bounds.items())
        x = profile.select(varied).to_numpy()
        # Work takes time in proportion to the reciprocal of a clock, a count of cores or, roughly, a power limit.
        self._time = _interpolant(1 / x, profile["time_s"].to_numpy())
        self._power = _interpolant(x, profile["power_w"].to_numpy())

    def __repr__(self) -> str:
        return f"PowerModel of {counted(self.profile.height, 'profiled setting')}: {self._ranges}"

    def predict(self, settings: Any) -> pl.DataFrame:
        """Give the settings with `time_s`, `power_w` and `energy_j`, which are null outside the profiled range.

        Args:
            settings: A table, such as `{"power_limit": [150, 200]}`; or plain numbers, if only one setting varies.
        """
        wanted, covered = self._checked(settings)
        are_within = (pl.col(name).is_between(*bounds) for name, bounds in self._bounds.items())
        in_range = wanted.select(pl.all_horizontal(are_within)).to_series()
        if outside := int((~in_range).sum()):
            warn(f"no prediction for {counted(outside, 'setting')} outside the profiled range ({self._ranges}).")
        in_range &= pl.Series(covered)
        if unenclosed := int((in_range.to_numpy() & ~self._encloses(wanted)).sum()):
            warn(f"the profiled points do not enclose {counted(unenclosed, 'setting')}; measure before you rely on it.")
        predicted = self._evaluate(wanted).with_columns(pl.when(in_range).then(pl.col(MEASURES)))
        if absurd := predicted["energy_j"].null_count() - int((~in_range).sum()):
            warn(f"no prediction for {counted(absurd, 'setting')}: the fit falls below zero. Profile nearer to it.")
        return predicted

    def best(
        self,
        goal: str = "energy",
        *,
        max_power_w: float | None = None,
        max_slowdown: float | None = None,
        among: Any = None,
    ) -> dict[str, float]:
        """Find the setting with the least "energy" or "time", and give it with its prediction.

        Args:
            goal: What to make least.
            max_power_w: A budget for the mean power. Peaks can exceed it.
            max_slowdown: How much longer than the fastest candidate the work may take: 0.05 for 5%.
            among: The settings that the device offers, as `predict` takes them. By default, a grid over the profile.

        >>> model = fit_power({"limit_w": [100, 150, 300], "time_s": [30, 20, 10], "power_w": [100, 150, 300]})
        >>> model.best("time", max_power_w=200)["limit_w"]
        200.0
        >>> model.best("energy", max_slowdown=0.05)["time_s"] <= 10.5
        True
        """
        measure = _GOALS[checks.choice("goal", goal, _GOALS)]
        candidates = (self._evaluate(self._grid()) if among is None else self.predict(among)).drop_nulls()
        if candidates.is_empty():
            cause = f"no candidate is in the profiled range ({self._ranges})."
            raise TelemetryError(cause, "Profile the extremes of the settings that you would use.")
        fastest_s = candidates["time_s"].to_numpy().min()
        if max_power_w is not None:
            budget_w, least_w = checks.number("the power budget", max_power_w), candidates["power_w"].to_numpy().min()
            candidates = candidates.filter(pl.col("power_w") <= budget_w * (1 + 1e-9))
            if candidates.is_empty():
                cause = f"no setting stays under {budget_w:g} W; the least predicted is {least_w:.4g} W."
                raise TelemetryError(cause, "Raise the budget, or profile lower settings.")
        if max_slowdown is not None:
            if (allowed := checks.number("max_slowdown", max_slowdown)) > 1:
                warn(f"max_slowdown is a share, so {allowed:g} allows {percent(allowed)} more time. 5% is 0.05.")
            slowdowns = candidates["time_s"] / fastest_s - 1
            candidates = candidates.filter(slowdowns <= allowed + 1e-9)
            if candidates.is_empty():
                cause = f"every setting within the power budget takes at least {slowdowns.to_numpy().min():.1%} longer."
                raise TelemetryError(cause, "Raise the budget, or allow that slowdown.")
        return candidates.sort(measure, "power_w").row(0, named=True)

    def _checked(self, settings: Any) -> tuple[pl.DataFrame, Bools]:
        """Give every setting of each row, and whether the row's other columns are as they were in the profile."""
        is_list = isinstance(settings, list | tuple | range) and not any(isinstance(row, Mapping) for row in settings)
        if len(self._varied) == 1 and (is_list or isinstance(settings, Real) or getattr(settings, "ndim", 0) == 1):
            settings = {self._varied[0]: np.ravel(settings)}
        cure = "Give a value for each setting; on the command line, as in --at A=1,B=2."
        table = UserTable(settings, "the table of settings", self._varied, if_missing=cure)
        given = (table.numbers(name, positive=True) for name in self.settings if name in table)
        # A setting that is left out was the same in every row of the profile.
        wanted = self.profile.select(self.settings)[[0] * table.height].with_columns(given)
        return wanted, self._setup.covers(table, wanted)[0]

    def _evaluate(self, settings: pl.DataFrame) -> pl.DataFrame:
        x = settings.select(self._varied).to_numpy()
        time_s, power_w = self._time(1 / x), self._power(x)
        measures = np.where((time_s > 0) & (power_w > 0), [time_s, power_w, time_s * power_w], np.nan)
        return settings.with_columns(**dict(zip(MEASURES, measures, strict=True))).fill_nan(None)

    def _encloses(self, settings: pl.DataFrame) -> Bools:
        """Tell whether each setting is in the profile's convex hull, where a prediction has points on all sides."""
        from scipy.spatial import ConvexHull

        enclosed = np.ones(settings.height, bool)
        if len(self._varied) > 1:
            known, x = (frame.select(self._varied).to_numpy() for frame in (self.profile, settings))
            extent = np.ptp(known, axis=0)
            x = x / extent
            for face in np.unique(ConvexHull(known / extent).equations.round(12), axis=0):
                enclosed &= x @ face[:-1] + face[-1] <= 1e-9
        return enclosed

    def _grid(self) -> pl.DataFrame:
        """Give the profiled settings and an even grid between them, in whole numbers where the profile has those."""
        per_axis = min(int(_MOST_CANDIDATES ** (1 / len(self._varied))), 1001)
        axes = []
        for name in self.settings:
            values = np.linspace(*self._bounds[name], per_axis)
            axes.append(np.unique(values.round() if (self.profile[name] % 1 == 0).all() else values))
        grid = pl.DataFrame({name: axis.ravel() for name, axis in zip(self.settings, np.meshgrid(*axes), strict=True)})
        return pl.concat([self.profile.select(self.settings), grid.filter(self._encloses(grid))])
