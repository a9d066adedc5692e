"""Pipe and DRAM activity from NVML's GPU performance monitoring, which Hopper and later have."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from statistics import fmean
from typing import Any

import pynvml

from gputelemetry.collect.cards import Card, call_or_none, gpu_instances
from gputelemetry.collect.nvml import Query
from gputelemetry.core.counters import COUNTERS, FRACTIONS, MIB
from gputelemetry.core.mig import Share, share_of_slices, share_that_weighs
from gputelemetry.readers.trace_format import Values

_METRICS = {name: getattr(pynvml, f"NVML_GPM_METRIC_{each.gpm}") for name, each in COUNTERS.items() if each.gpm}
_SHORTEST_SPAN_S = 0.1  # NVML's own limit


def open_gpm(card: Card) -> Query | None:
    """A reader of the card's activity since it was last read; None if GPM does not work on it."""
    support = call_or_none(pynvml.nvmlGpmQueryDeviceSupport, card.handle)
    if not support or not support.isSupportedDevice:
        return None
    with suppress(pynvml.NVMLError):
        if card.instances is None:
            return _Monitor(partial(pynvml.nvmlGpmSampleGet, card.handle)).read
        instances = gpu_instances(card)
        shares = [share_of_slices(each.slices, card.model) for each in instances if each.slices]
        if instances and all(each.slices and each.gpu_instance is not None for each in instances):
            fillers = (partial(pynvml.nvmlGpmMigSampleGet, card.handle, each.gpu_instance) for each in instances)
            return partial(_mean_of_instances, [_Monitor(fill) for fill in fillers], shares)
    return None


class _Monitor:
    """Two snapshots of the counters, which take turns at being the older."""

    def __init__(self, fill: Callable[[Any], object]) -> None:
        self._fill = fill
        self._older, self._newer = pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()
        self._request = pynvml.c_nvmlGpmMetricsGet_t()
        self._request.version, self._request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_METRICS)
        self._results = dict(zip(_METRICS, self._request.metrics, strict=False))
        for column, result in self._results.items():
            result.metricId = _METRICS[column]
        fill(self._older)
        self._older_at: float | None = time.monotonic()

    def read(self) -> Values:
        if self._older_at is not None and time.monotonic() - self._older_at <= _SHORTEST_SPAN_S:
            return {}
        try:
            self._fill(self._newer)
        except pynvml.NVMLError:
            self._older_at = None  # a profiler may hold the counters, and a mean across that would be false
            return {}
        has_pair = self._older_at is not None
        self._request.sample1, self._request.sample2 = self._older, self._newer
        self._older, self._newer, self._older_at = self._newer, self._older, time.monotonic()
        if not has_pair or call_or_none(pynvml.nvmlGpmMetricsGet, self._request) is None:
            return {}
        return {
            column: value * (0.01 if column in FRACTIONS else MIB)
            for column, result in self._results.items()
            if result.nvmlReturn == pynvml.NVML_SUCCESS and math.isfinite(value := result.value)
        }


def _mean_of_instances(monitors: list[_Monitor], shares: list[Share]) -> Values:
    """Only over those that the driver shows us. The rest of the card may be another job's, so it is not known idle."""
    readings = [monitor.read() for monitor in monitors]
    return {
        column: fmean((each[column] for each in readings), [getattr(one, share_that_weighs(column)) for one in shares])
        for column in FRACTIONS
        if all(column in reading for reading in readings)
    }
