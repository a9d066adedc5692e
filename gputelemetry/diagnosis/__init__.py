"""One job's limiter and findings, worked out from its row for all jobs at once."""
