"""Work out each job's limiter and findings from its row of the job table, for all jobs at once."""
