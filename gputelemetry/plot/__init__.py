"""Plots of one job and of a fleet. Each takes `ax=`, or makes a figure, and returns the axes.

`cascade`, `heatmap` and `timeline` take a `JobProfile`; `roofline` and `hours` take that or a fleet; `scaling` takes
the table of `gt.scaling`; the rest take a fleet.
A fleet is a `FleetStudy`, or a job table, which is then studied with the default filters.
In a narrow figure, such as one column of a paper, they use smaller type.
"""

from gputelemetry.plot.cascade import cascade
from gputelemetry.plot.fleet import correlations, daily, energy, energy_rates, hours, imbalance, memory, pipes, sizes
from gputelemetry.plot.job import heatmap, timeline
from gputelemetry.plot.roofs import roofline
from gputelemetry.plot.speedup import scaling

__all__ = [
    "cascade",
    "correlations",
    "daily",
    "energy",
    "energy_rates",
    "heatmap",
    "hours",
    "imbalance",
    "memory",
    "pipes",
    "roofline",
    "scaling",
    "sizes",
    "timeline",
]
