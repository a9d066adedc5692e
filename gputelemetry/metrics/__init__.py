"""From samples to the job table, in three steps: reduce each slice, merge the partials, finish each job.

Each subject's module holds its part of all three. A `reduce` function turns a chunk into a few numbers for
each segment, with numpy; `merge` and the job's formulas are polars expressions over those numbers.
"""
