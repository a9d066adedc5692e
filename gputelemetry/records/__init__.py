"""A scheduler's output, read into job records: one for each run of a job."""
