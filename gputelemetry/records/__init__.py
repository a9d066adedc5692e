"""A scheduler's output, read into job records: one for each run of a job.

`load` reads each file with one of the `formats`, `fields` makes records of that, and `merge` leaves each run once.
`find` then looks a job up by its id.
"""
