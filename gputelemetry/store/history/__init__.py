"""Bring what a store remembers of its samples up to date: partials, the jobs' rows and `gpu_hours`."""
